"""A client's estimate of its own position: the state model, run block by block, and a filter over its outputs."""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.arrays import Params
from wc_jax.models.state.spec import StateSpec
from wc_jax.models.state.state_model import Estimate, KVCaches
from wc_jax.world.extrapolation import complementary_filter
from wc_jax.world.frames import concatenate, take
from wc_jax.world.geometry import round_float16


class Tracker(flax.struct.PyTreeNode):
    """What the state model carries from one block to the next."""

    map_id: jax.Array
    caches: KVCaches
    position: jax.Array  # The index of the last frame read, in the state model's window.
    last: tuple[jax.Array, jax.Array]  # That frame's latents and ticks.
    bias: Float[jax.Array, "3"]  # Added to every estimated place.


def start(
    spec: StateSpec, params: Params, latents: jax.Array, ticks: jax.Array, map_id: jax.Array, feet: jax.Array
) -> Tracker:
    """Returns the tracker after frame 0, in which the player is known to stand at `feet` [3]."""
    estimate, caches = spec.read(params, round_float16(latents), ticks, map_id)
    error = feet - estimate.place[0]
    bias = error if spec.tracking.anchor_at_start else jnp.zeros_like(error)
    return Tracker(map_id, caches, jnp.zeros((), int), (latents, ticks), bias)


def read(
    spec: StateSpec, params: Params, tracker: Tracker, latents: jax.Array, ticks: jax.Array
) -> tuple[Tracker, Estimate]:
    """Runs the state model on the next block, and returns the new tracker and the block's estimates.

    The frame before the block is read again, so that starting a new window needs no branch.
    """
    seen = concatenate(tracker.last, (latents, ticks))
    estimate, caches = spec.read(
        params, round_float16(seen[0]), seen[1], tracker.map_id, caches=tracker.caches, start=tracker.position
    )
    position = (tracker.position + len(latents)) % (spec.state_model.window - 1)
    tracker = tracker.replace(caches=caches, position=position, last=take(seen, slice(-1, None)))
    return tracker, take(estimate, slice(1, None))


def locate(spec: StateSpec, tracker: Tracker, estimate: Estimate, before: jax.Array) -> jax.Array:
    """Returns the filtered positions [K, 3] of a block that started at the position `before`."""
    return complementary_filter(before, estimate.move, estimate.place + tracker.bias, spec.tracking.place_weight)
