"""What is timed: a model of some size, and a made-up round for it."""

import dataclasses
import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax import geometry, presets
from wc_jax.client.block import Inputs
from wc_jax.client.program import Program, Weights
from wc_jax.client.replay import Replay
from wc_jax.game import BLOCK, COUNTER_STRIKE, DOOM, VIDEO_PER_LATENT, Game
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.models.cells import CellTable
from wc_jax.models.codecs.patches import PatchCodec
from wc_jax.models.codecs.tae import TinyVae
from wc_jax.models.frozen import as_bits
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.state_spec import HeadsConfig, StateSpec
from wc_jax.training.stand_ins import PROMPT_ROWS
from wc_jax.world.bank import Bank, Entry
from wc_jax.world.frames import Controls, Frames, Seat, Window, state_cameras, take
from wc_jax.world.table import PlayerTable, with_history

_CELLS = 1860  # As released.
_ROOM, _ROOMS = np.array([768, 768, 256], np.float32), 6  # The map is a square of rooms, about as large as de_dust2.


class Workload(flax.struct.PyTreeNode):
    program: Program = flax.struct.field(pytree_node=False)
    weights: Weights
    autoencoder: Autoencoder

    @property
    def spec(self) -> ModelSpec:
        return self.program.spec

    def changed(self, clients: int, precision: str | None) -> "Workload":
        """With room for `clients`, and past the opening blocks."""
        spec, heads = self.spec, self.program.heads
        game = dataclasses.replace(spec.game, players=max(spec.game.players, clients))
        generator = dataclasses.replace(spec.generator, dtype=precision or spec.generator.dtype)  # type: ignore[arg-type]
        sampling = dataclasses.replace(spec.sampling, opening_blocks=0)
        spec = dataclasses.replace(spec, game=game, generator=generator, sampling=sampling)
        program = dataclasses.replace(self.program, spec=spec, heads=heads and dataclasses.replace(heads, game=game))
        return dataclasses.replace(self, program=program)


def random_params(shapes: Params, dtype: str = "float32") -> Params:
    """No weight is zero, and norms pass their input on."""
    noise = np.random.default_rng(0).uniform(-1, 1, 1_000_003).astype(np.float32)

    def draw(path: tuple, leaf: Any) -> jax.Array:
        scale = leaf.shape[-2] ** -0.5 if path[-1].key == "kernel" else 0.05
        return jnp.asarray(
            np.resize(((path[-1].key == "scale") + scale * noise[: leaf.size]).astype(dtype), leaf.shape)
        )

    return jax.tree.map_with_path(draw, shapes)


def of_preset(name: str, precision: str | None) -> Workload:
    """With random weights. `mid` is `paper` with a smaller generator and 6 x 10 tokens."""
    codec: Any
    if name == "doom":
        model, heads, game, codec = presets.DOOM, presets.DOOM_HEADS, DOOM, PatchCodec()
    else:
        model, heads, game, codec = presets.PAPER, HeadsConfig(), COUNTER_STRIKE, TinyVae()
    if name == "mid":
        dtype: Any = precision or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
        sizes = dataclasses.replace(model.generator, dim=1536, heads=12, ffn_dim=7168, layers=4, dtype=dtype)
        model, codec = dataclasses.replace(model, generator=sizes), TinyVae(size=(192, 320), dtype=dtype)
    spec = ModelSpec(**vars(model), stage=4, game=game, latent_shape=codec.latent_shape)
    cells = CellTable((256.0, 256.0, 64.0), tuple((0, *divmod(n, 43), 0) for n in range(_CELLS)))
    state = StateSpec(**vars(heads), game=game, latent_shape=codec.latent_shape, cells=cells)
    text, generator = spec.generator.text_dim, random_params(spec.param_shapes(), precision or spec.generator.dtype)
    prompt = jax.random.normal(jax.random.key(0), (1, PROMPT_ROWS, text)) if text else None
    weights = Weights(as_bits(generator), prompt, random_params(state.param_shapes()))
    return Workload(Program(spec, state, True, True), weights, Autoencoder(codec, random_params(codec.param_shapes())))


def walks(count: int, frames: int, seed: int) -> np.ndarray:
    """State rows [count, frames, 6] of players who each cross a room, turning as they go."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 1, frames)[:, None]
    start, end = rng.uniform(0.15, 0.85, (2, count, 1, 2))
    feet = _ROOM[:2] * (rng.integers(_ROOMS, size=(count, 1, 2)) + start + time * (end - start))
    yaw = rng.uniform(-180, 180, (count, 1, 1)) + frames * time * rng.normal(0, 8, (count, 1, 1))
    return np.concatenate([feet, 0 * yaw, yaw, 0 * yaw, 1 + 0 * yaw], -1, dtype=np.float32)


@functools.partial(jax.jit, static_argnums=(0, 2))
def room_views(game: Game, states: jax.Array, grid: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """The cameras and the depth of state rows [..., 6]."""
    cameras = state_cameras(game, states)
    pose = cameras[..., None, None, :3, :]
    rays = geometry.rotate(pose[..., :3], geometry.cell_rays(grid, np.array(game.tans, np.float32)))
    return cameras, (jnp.abs(_ROOM * (rays > 0) - pose[..., 3] % _ROOM) / jnp.abs(rays)).min(-1)


def full_bank(game: Game, owners: int, places: int, grid: tuple[int, int]) -> Bank:
    """Of views from all over the map."""
    bank, admit = Bank.empty(owners, places, grid), jax.jit(Bank.admit, static_argnums=1, donate_argnums=0)
    for block in range(places):
        entries = Entry(jnp.full(owners, block), *room_views(game, walks(owners, 4 * BLOCK, block)[:, :BLOCK], grid))
        bank = admit(bank, game, entries, jnp.arange(owners))
    return bank


def made_up_round(game: Game, latent_shape: tuple[int, int, int], clients: int, frames: int) -> Replay:
    """Everyone holds the first button, and is labelled as visible."""
    ticks = VIDEO_PER_LATENT * game.substeps
    states, video = walks(game.players, frames, 0).swapaxes(0, 1), (clients, frames, VIDEO_PER_LATENT)
    substeps = np.zeros((frames, game.players, ticks, len(game.buttons) + 3), np.float32)
    substeps[..., [0, -1]] = 1
    path = states[:, :, None, :3].repeat(VIDEO_PER_LATENT, 2)
    controls = Controls(
        buttons=np.zeros((*video, len(game.buttons)), np.float32),
        turns=np.zeros((*video, 2), np.float32),
        weapon=np.zeros(video, np.int32),
        signals=np.zeros((clients, frames, 5), np.int32),
        tans=np.tile(np.array(game.tans, np.float32), (clients, frames, 1)),
        ticks=np.zeros((clients, frames, ticks, len(game.buttons + game.other_buttons) + 3), np.float32),
    )
    slots = np.arange(clients, dtype=np.int32)
    return Replay(
        Seat(slots, np.full((clients, game.players), game.teams[0].id, np.int32), 0 * slots),
        np.random.default_rng(0).standard_normal((clients, 1, *latent_shape), np.float32),
        Inputs(controls, np.ones((clients, frames, game.players), bool)),
        PlayerTable(states, substeps, np.zeros(states.shape[:2], np.int32), path=path),
    )


def windows(game: Game, latent_shape: tuple[int, int, int], size: int, frames: int) -> Window:
    """A batch, all of one player."""
    source = made_up_round(game, latent_shape, 1, frames)
    seat, inputs, players = *take((source.seats, source.inputs), 0), with_history(game, source.players)
    latents = np.random.default_rng(0).standard_normal((frames, *latent_shape), np.float32)
    own = Frames(latents, inputs.controls, state_cameras(game, players.states[:, 0]), players, inputs.visible)
    return jax.tree.map(lambda x: jnp.stack([x] * size), Window(seat, own))
