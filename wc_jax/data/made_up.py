"""Synthetic rounds and windows with the shapes of real ones, for the benchmark and as stand-in training data."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client.block import PlayerInputs
from wc_jax.client.replay import Replay
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.world.controls import Controls, ObserverSignals
from wc_jax.world.frames import Frames, PlayerInfo, Window, take
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import PlayerTable, with_history

ROOM = np.array([768, 768, 256], np.float32)
"""The size of a room, in u. The map is a square of rooms, about as large as de_dust2."""

_ROOMS = 6  # Rooms along a side of the map.


def walks(count: int, frames: int, *, seed: int) -> PlayerState:
    """Returns the states [count, frames] of players who each cross a room, turning as they go."""
    rng = np.random.default_rng(seed)
    time = np.linspace(0, 1, frames)
    start, end = rng.uniform(0.15, 0.85, (2, count, 1, 2))
    feet = ROOM[:2] * (rng.integers(_ROOMS, size=(count, 1, 2)) + start + time[:, None] * (end - start))
    yaw = (rng.uniform(-180, 180, (count, 1)) + frames * time * rng.normal(0, 8, (count, 1))).astype(np.float32)
    position = np.insert(feet, 2, 0, -1).astype(np.float32)
    return PlayerState(position, yaw, np.zeros_like(yaw), np.ones_like(yaw, bool))


def replay(game: Game, clock: Clock, latent_shape: tuple[int, int, int], *, clients: int, frames: int) -> Replay:
    """Returns a round in which everyone holds the first button, and is labelled as visible."""
    ticks = clock.video_per_latent * game.substeps
    states = jax.tree.map(lambda x: x.swapaxes(0, 1), walks(game.players, frames, seed=0))
    valid = np.ones((frames, game.players, ticks), bool)
    buttons = np.eye(len(game.buttons), dtype=np.float32)[np.zeros(valid.shape, int)]
    inputs = TickInput(buttons, np.zeros((*valid.shape, 2), np.float32), valid)
    video = clients, frames, clock.video_per_latent
    controls = Controls(
        buttons=np.zeros((*video, len(game.buttons)), np.float32),
        turns=np.zeros((*video, 2), np.float32),
        weapon=np.zeros(video, np.int32),
        signals=ObserverSignals.from_columns(np.zeros((clients, frames, 5), np.int32)),
        tan_half_fov=np.tile(np.array(game.tan_half_fov, np.float32), (clients, frames, 1)),
        state_input=np.zeros((clients, frames, ticks, len(game.state_model_buttons) + 3), np.float32),
    )
    slots = np.arange(clients, dtype=np.int32)
    return Replay(
        PlayerInfo(slots, np.full((clients, game.players), game.teams[0].id, np.int32), np.zeros_like(slots)),
        np.random.default_rng(0).standard_normal((clients, 1, *latent_shape), np.float32),
        PlayerInputs(controls, np.ones((clients, frames, game.players), bool)),
        PlayerTable(states, inputs, np.zeros(states.shape, np.int32)).with_still_path(clock.video_per_latent),
        clock,
    )


def windows(game: Game, clock: Clock, latent_shape: tuple[int, int, int], *, size: int, frames: int) -> Window:
    """Returns a batch of `size` equal windows."""
    source = replay(game, clock, latent_shape, clients=1, frames=frames)
    info, inputs = take((source.infos, source.inputs), 0)
    players = with_history(game, source.players)
    latents = np.random.default_rng(0).standard_normal((frames, *latent_shape), np.float32)
    own = Frames(latents, inputs.controls, players.states[:, 0].camera(game), players, inputs.visible)
    return jax.tree.map(lambda x: jnp.stack([x] * size), Window(info, own))
