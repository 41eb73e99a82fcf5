"""A client's estimate of its own position: the state model, read block by block, and the filter over it."""

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.game import BLOCK
from wc_jax.geometry import round_float16
from wc_jax.models.layers import Params
from wc_jax.models.state_model import Estimate, KVCaches
from wc_jax.state_spec import StateSpec
from wc_jax.world.extrapolation import complementary_filter
from wc_jax.world.frames import concatenate, take


class Tracker(flax.struct.PyTreeNode):
    map_id: jax.Array
    caches: KVCaches
    position: jax.Array  # Of the last frame read, in the state model's window.
    last: tuple[jax.Array, jax.Array]  # That frame's latents and ticks.
    bias: jax.Array  # [3], added to every estimated place


def start(
    spec: StateSpec, params: Params, latents: jax.Array, ticks: jax.Array, map_id: jax.Array, feet: jax.Array
) -> Tracker:
    """Reads frame 0, which was taken at `feet`."""
    estimate, caches = spec.read(params, round_float16(latents), ticks, map_id)
    bias = (feet - estimate.place[0]) * spec.tracking.anchor_at_start
    return Tracker(map_id, caches, jnp.zeros((), int), (latents, ticks), bias)


def read(
    spec: StateSpec, params: Params, tracker: Tracker, latents: jax.Array, ticks: jax.Array
) -> tuple[Tracker, Estimate]:
    """Reads the next block. The frame before it is read again, so that starting a new window is no branch."""
    seen = concatenate(tracker.last, (latents, ticks))
    estimate, caches = spec.read(
        params, round_float16(seen[0]), seen[1], tracker.map_id, caches=tracker.caches, start=tracker.position
    )
    position = (tracker.position + BLOCK) % (spec.state_model.window - 1)
    tracker = tracker.replace(caches=caches, position=position, last=take(seen, slice(-1, None)))
    return tracker, take(estimate, slice(1, None))


def locate(spec: StateSpec, tracker: Tracker, estimate: Estimate, before: jax.Array) -> jax.Array:
    """The filtered positions [4, 3] of a block that started at `before`."""
    return complementary_filter(before, estimate.move, estimate.place + tracker.bias, spec.tracking.place_weight)
