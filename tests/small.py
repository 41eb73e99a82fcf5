"""Small models with random weights, and real inputs from the shipped rounds."""

import dataclasses
import functools

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import wc_jax
from data_pipeline.doom import arena
from wc_jax.client.client import Weights
from wc_jax.data.recordings import Recordings
from wc_jax.game import DOOM
from wc_jax.game.clock import Clock
from wc_jax.models import presets, serving
from wc_jax.models.conditions import bind
from wc_jax.models.extensions.hook import WindowView
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.depth_head import DepthConfig
from wc_jax.models.state.spec import StateSpec, Tracking
from wc_jax.models.state.state_model import StateModelConfig
from wc_jax.weights import bundle
from wc_jax.world.extrapolation import Kinematics, extrapolate
from wc_jax.world.frames import Frames, PlayerInfo, Window, take
from wc_jax.world.players import PlayerState
from wc_jax.world.table import with_history

LATENT_SHAPE = (3, 4, 6)
CLOCK = Clock(DOOM.fps, video_per_latent=4, block=4)
SHIPPED_CLOCK = Clock(DOOM.fps, video_per_latent=1, block=4)
OTHER_CLOCKS = [SHIPPED_CLOCK, Clock(DOOM.fps, video_per_latent=2, block=1)]


_SIZES = {"dim": 48, "heads": 2, "ffn_dim": 96, "layers": 2, "ray_hidden": 16, "ray_features": 8, "injector_hidden": 16}
SMALL_MINI = _SIZES | {"dtype": "float32", "unroll": False, "injector_block": 0}
"""What shrinks `mini`'s generator."""

PRIORS = dataclasses.asdict(presets.TINY.generator)


def for_clocks(*clocks):
    return pytest.mark.parametrize(
        "clock", clocks, ids=lambda clock: f"stride {clock.video_per_latent}, block {clock.block}"
    )


def small_spec(stage, clock=CLOCK, **changes):
    """A shrunken `mini`, with some of its parts' fields changed: small_spec(3, generator={"remat": True})."""
    changes["generator"] = SMALL_MINI | changes.get("generator", {})
    parts = {name: dataclasses.replace(part, **changes.get(name, {})) for name, part in vars(presets.MINI).items()}
    parts["generator"] = dataclasses.replace(parts["generator"], frames_per_block=clock.block)
    return ModelSpec(
        **parts, stage=stage, game=DOOM, latent_shape=LATENT_SHAPE, video_per_latent=clock.video_per_latent
    )


def small_state_spec(clock=CLOCK):
    depth = DepthConfig(width=8, blocks=0, half_blocks=0, channels=8, readout_width=8, scale=2)
    sizes = {"dim": 8, "layers": 1, "heads": 1, "action_dim": 8, "action_layers": 1, "action_heads": 1}
    sizes |= {"grid_channels": (8, 8), "body": (8, 8), "embeddings": (2, 2, 2), "stage_hidden": 8}
    model = StateModelConfig(9, (8, 8), (1, 1), **sizes)
    cells = CellTable((128.0, 128.0, 64.0), ((0, 0, 0, 0),))
    tracking = Tracking(gain=0.1, wall_cells=8).in_mode("steady")
    return StateSpec(
        model,
        depth,
        tracking,
        game=DOOM,
        latent_shape=LATENT_SHAPE,
        video_per_latent=clock.video_per_latent,
        cells=cells,
    )


def random_params(spec, seed=0):
    """No weight is zero, so every path of the model matters."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        scale = leaf.shape[-2] ** -0.5 if path[-1].key == "kernel" else 0.3
        return rng.normal(path[-1].key == "scale", scale, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, spec.param_shapes())


def bound(spec, params, prompt, batch, **options):
    """The generator of a batch whose context is frame 0."""
    return bind(spec, params, prompt, batch, batch.frames.latents[:, :1], **options)


def client_weights(spec, state_spec=None):
    """Random weights, in the form that clients take."""
    generator = serving.for_clients(spec.generator, random_params(spec))
    return Weights(generator, None, state_spec and random_params(state_spec))


def states_of(columns):
    """Player states from rows of x, y, z, yaw, pitch and alive."""
    return PlayerState.from_columns(np.array(columns, np.float32))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@functools.cache
def shipped_round():
    return Recordings.open(bundle.locate(bundle.ROUNDS)).find(None)


@functools.cache
def shipped_model():
    return wc_jax.load("doom")


@functools.cache
def replay(frames, slots=(0, 1, 2, 3), clock=CLOCK, model=None):
    """With the first latents of `model`, or of the shipped one."""
    game_round = shipped_round()
    slots = list(slots)
    latents = game_round.first_latents(slots, (model or shipped_model()).autoencoder)
    return game_round.replay(slots, game_round.segment(0, frames, clock), latents)


def windows(frames, clock=CLOCK):
    """A batch of the four players' views, with random latents."""
    source = replay(frames, clock=clock)
    players = jax.tree.map(lambda x: np.stack([x] * 4), with_history(DOOM, source.players))
    cameras = np.asarray(source.players.states.camera(DOOM)).swapaxes(0, 1)
    latents = normal(4, frames, *LATENT_SHAPE)
    return Window(source.infos, Frames(latents, source.inputs.controls, cameras, players, source.inputs.visible))


def first_window(frames, clock=CLOCK):
    return take(windows(frames, clock), slice(1))


def standing(columns, grid=(24, 32), visible=(True,) * 4):
    """One frame of four players, seen from slot 0."""
    states = states_of([columns])
    frames = take(first_window(5).frames, (0, slice(1)))
    players = frames.players.replace(states=states, history=None)
    return WindowView(
        game=DOOM,
        config=presets.DOOM.conditioning,
        clock=CLOCK,
        grid=grid,
        extent=np.array([[-300, -300, 0], [300, 300, 0]], np.float32),
        centre=np.zeros(3, np.float32),
        ray_unit=160.0,
        causal_block=4,
        info=PlayerInfo(0, np.array([2, 2, 3, 3]), 0),
        frames=frames.replace(players=players, visible=np.array([visible]), cameras=states[:, 0].camera(DOOM)),
        context=np.zeros((1, *LATENT_SHAPE), np.float32),
        anchor=np.eye(4, dtype=np.float32),
        shows_players=True,
    )


def assert_close(got, want, tolerance=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), got, want)


def clearance(points):
    """The true distance of `points` [..., 2] from the arena's walls, in the largest coordinate."""
    to_pillars = np.abs(points[..., None, :] - np.array(list(arena.PILLARS))).max(-1).min(-1) - arena.PILLAR_HALF
    return np.minimum(arena.HALF - np.abs(points).max(-1), to_pillars)


def extrapolation_errors(game_round, slot, frames):
    """By how far a client's rule misses a recorded player after that many frames, from each frame on.

    It leaves out the frames near other players, and also returns the player's least distance from a wall on the way.
    """
    players = game_round.segment(0, game_round.latent_frames(slot, SHIPPED_CLOCK), SHIPPED_CLOCK).table
    places = players.states.position
    own = take(players, (slice(None), slot))
    table = pq.read_table(game_round.file(slot, "ticks.parquet"))
    velocities = np.column_stack([table[f"velocity_{axis}"] for axis in "xyz"])
    ahead = np.arange(len(places) - frames)[:, None] + np.arange(1, frames + 1)
    is_alone = np.sort(np.abs(places - places[:, slot, None]).max(-1))[:, 1] > 2 * DOOM.body_width
    ahead = ahead[is_alone[ahead].all(1)]
    floor = jax.device_put(take(shipped_model().state_model.floors, 0))

    def end(position, velocity, ticks, yaw):
        return extrapolate(DOOM, Kinematics(position, velocity, 0, 0), ticks, yaw, walls=floor)[1][-1]

    starts = ahead[:, 0] - 1
    ends = jax.jit(jax.vmap(end))(
        places[starts, slot], velocities[starts], take(own.ticks, (ahead, 0)), own.states.yaw[ahead]
    )
    return np.linalg.norm(ends - places[ahead[:, -1], slot], axis=-1), clearance(places[ahead, slot, :2]).min(1)
