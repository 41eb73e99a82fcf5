"""Who a client sees, judged from the depth of its own frames.

The depth head reads each frame with its neighbours, so the range of frames that it is given is part of each rule.
"""

import functools
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.client.scene import DepthOf
from wc_jax.game import BLOCK, Game
from wc_jax.world import visibility
from wc_jax.world.frames import concatenate, take
from wc_jax.world.table import PlayerTable


class Sight(NamedTuple):
    """Where a client looks, and where the others are, in each video frame of some latent frames."""

    cameras: jax.Array  # [F, 4, 4, 4]
    feet: jax.Array  # [F, 4, P, 3]
    others: jax.Array  # [F, P]: alive, and not the client


def sight_of(game: Game, slot: jax.Array, players: PlayerTable, yaw: jax.Array, pitch: jax.Array) -> Sight:
    """From a table with paths, and the client's angles [F, 4]."""
    feet = players.path.swapaxes(1, 2)
    others = players.alive & (jnp.arange(game.players) != slot)
    return Sight(geometry.camera(feet[:, :, slot], yaw, pitch, game.eye_height), feet, others)


def labels(game: Game, sight: Sight, depth: jax.Array) -> jax.Array:
    """Who is visible [F, P], in any video frame, against `depth` [F, 4, rows, columns]."""
    test = jax.vmap(jax.vmap(functools.partial(visibility.visible_players, game)))
    return test(sight.cameras, depth, sight.feet).any(1) & sight.others


def expected_depth(game: Game, seen: Sight, depth: jax.Array, target: Sight) -> jax.Array:
    """The `depth` of frames already seen, moved into the cameras of a block that is not generated yet."""
    points = visibility.back_project(game, seen.cameras, depth).reshape(-1, 3)
    return jax.vmap(jax.vmap(lambda camera: visibility.reproject(game, points, camera, depth.shape[2:])))(
        target.cameras
    )


class Trail(flax.struct.PyTreeNode):
    """The frames that a client judges by. Copies of frame 0 fill the room that is not used yet."""

    first: Sight  # Frame 0.
    opening: jax.Array  # The latents of frames 0 and 1.
    recent: Sight
    latents: jax.Array  # The recent frames, and one before them.
    count: jax.Array  # Frames after frame 0 so far.

    @classmethod
    def start(cls, sight: Sight, latents: jax.Array, recent: int) -> "Trail":
        copies = jnp.zeros(recent + 1, int)
        return cls(sight, latents[copies[:2]], take(sight, copies[1:]), latents[copies], jnp.zeros((), int))

    def add(self, sight: Sight, latents: jax.Array) -> "Trail":
        recent, kept = take(concatenate((self.recent, self.latents), (sight, latents)), slice(BLOCK, None))
        opening = self.opening.at[1].set(jnp.where(self.count == 0, latents[0], self.opening[1]))
        return Trail(self.first, opening, recent, kept, self.count + BLOCK)

    def recent_depth(self, depth_of: DepthOf, opening: bool) -> jax.Array:
        depth = depth_of(self.latents[1:]) if opening else depth_of(self.latents)[1:]
        zero = len(depth) - 1 - self.count  # Where frame 0 is, whose one video frame has the first channel.
        return jnp.where((jnp.arange(len(depth)) <= zero)[:, None, None, None], depth[jnp.maximum(zero, 0), 0], depth)

    def first_labels(self, game: Game, depth_of: DepthOf, opening: bool) -> jax.Array:
        depth = depth_of(self.opening[: 1 if opening else 2])
        return labels(game, self.first, jnp.broadcast_to(depth[0, 0], depth[:1].shape))

    def last_labels(self, game: Game, depth_of: DepthOf) -> jax.Array:
        """Those of the newest block, which an opening block keeps for good."""
        return labels(game, take(self.recent, slice(-BLOCK, None)), depth_of(self.latents[-BLOCK - 1 :])[1:])
