"""The priors of a small model: learnt images of the map and of the bodies, and the denoising around them.

A token spans many pixels, so with one ray and one splat for each, every edge is left to be guessed. The priors draw an
image of features in the frame's camera instead. It is cut into the tokens' patches, which are embedded, and from which
a linear layer guesses the latents. The DiT then corrects that guess, from the noisy latents and from its context.
"""

import dataclasses
import functools

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import Game
from wc_jax.models.extensions.body_image import Bodies, BodyImage, bodies_in_view
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.gaussian_head import Normal
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.extensions.map_image import MapImage, MapRays, map_rays
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import FAN_IN, ZEROS, Linear, Mlp
from wc_jax.world.frames import Tree, take

_SPREAD_GAIN = 4.0
_FIRST_SPREAD = 0.5
_SPREAD_RANGE = 4.0  # The largest change of its logarithm.
_FAINT = 0.05  # A guessed latent of less than this size counts as none.


class PriorInputs(flax.struct.PyTreeNode):
    """What the priors need of a window."""

    rays: MapRays
    bodies: Bodies
    seen: jax.Array | None  # For recall, the latents of the first G frames by token, [G, h, w, n]
    latent_channels: int = flax.struct.field(pytree_node=False)


class ImageEmbedding(nn.Module):
    """Draws the image. Returns its embedding [B, F, S, D], and its guess of the latents [B, F, H, W, C] if any."""

    config: GeneratorConfig

    @nn.compact
    def __call__(self, inputs: PriorInputs, only: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        config = self.config
        lead = inputs.rays.eye.shape[:2]
        rays, bodies = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (inputs.rays, inputs.bodies))
        drawn = np.arange(lead[0])[:, None] * lead[1] + np.arange(config.frames_per_block)
        if only is not None:
            lead = drawn.shape

        def pick(tree: Tree) -> Tree:
            return tree if only is None else take(tree, only + drawn.ravel())

        image, wall_distance = MapImage(config, name="map")(rays, inputs.seen, pick)
        if config.body_image:
            image = BodyImage(config.body_poses, name="bodies")(image, wall_distance, pick(bodies))
        # On a CPU, drawing it in the patches' order is three times as slow.
        image = jax.lax.optimization_barrier(image)
        cells = config.image_cells
        rows, columns = (side // cells for side in wall_distance.shape[1:])
        patches = image.reshape(*lead, rows, -1, columns, cells).swapaxes(3, 4).reshape(*lead, rows * columns, -1)
        init = FAN_IN if config.from_scratch else ZEROS
        tokens = Linear(config.dim, dtype=config.dtype, kernel_init=init, name="tokens")(patches)
        if not config.prior_skip:
            return tokens, None
        width = config.patch**2 * inputs.latent_channels
        guess = Linear(width, dtype=config.dtype, kernel_init=FAN_IN, name="guess")(patches).astype(jnp.float32)
        guess = guess.reshape(*lead, rows, columns, config.patch, config.patch, -1).swapaxes(3, 4)
        return tokens, guess.reshape(*lead, rows * config.patch, columns * config.patch, -1)


def _in_window(frames: int, start: jax.Array, block: jax.Array) -> jax.Array:
    """Returns windows [B, frames, ...] of zeros, with `block` from `start` on."""
    zeros = jnp.zeros((len(block), frames, *block.shape[2:]), block.dtype)
    return jax.lax.dynamic_update_slice_in_dim(zeros, block, start, 1)


@dataclasses.dataclass(frozen=True)
class Priors(Hook):
    """Adds the embedded image to the tokens. With `prior_skip`, the DiT also denoises around the image's guess.

    That is EDM's preconditioning, with a mean. The DiT is given the best linear estimate of the clean latents, and
    predicts its error. So none of its width is spent on carrying the noise from its input to its output.
    """

    config: GeneratorConfig

    def _inputs(self, view: WindowView) -> PriorInputs:
        rows, columns = (side * self.config.image_cells for side in view.grid)
        seen = None
        if self.config.recall_hidden:
            patch = self.config.patch
            seen = view.context.reshape(len(view.context), view.grid[0], patch, view.grid[1], -1).swapaxes(2, 3)
            seen = jax.lax.collapse(seen, 3)
        bodies = bodies_in_view(view, poses=self.config.body_poses)
        return PriorInputs(map_rays(view, (rows, columns)), bodies, seen, view.context.shape[-1])

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        return conditions.replace(extra=conditions.extra | {"priors": self._inputs(view)})

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        assert conditions.rays is not None
        lead = conditions.rays.shape[:2]
        size = tuple(side * self.config.image_cells for side in conditions.rays.shape[2:4])
        blank = MapRays.blank(len(game.maps), size), Bodies.blank()
        rays, bodies = jax.tree.map(lambda x: jnp.broadcast_to(x, (*lead, *np.shape(x))), blank)
        seen = jnp.zeros((*conditions.rays.shape[:4], self.config.patch**2 * latent_channels))
        inputs = PriorInputs(rays, bodies, seen if self.config.recall_hidden else None, latent_channels)
        return conditions.replace(extra=conditions.extra | {"priors": inputs})

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        inputs = conditions.extra["priors"]
        tokens, guess = ImageEmbedding(self.config, name="priors")(inputs, conditions.only)
        terms = {} if guess is None else {"guess": Normal(guess, self._spread(tokens, guess, module))}
        if conditions.only is not None:
            frames = inputs.rays.eye.shape[1]
            tokens, terms = jax.tree.map(functools.partial(_in_window, frames, conditions.only), (tokens, terms))
        embeddings = embeddings.replace(ray=tokens if embeddings.ray is None else embeddings.ray + tokens)
        return embeddings.replace(extra_by_frame=embeddings.extra_by_frame | terms)

    def _spread(self, tokens: jax.Array, guess: jax.Array, module: nn.Module) -> jax.Array:
        """Returns how far the latents are expected to lie from `guess`: little on a bare wall, and much on a player."""
        config = self.config
        log_spread = _SPREAD_GAIN * module.param("prior_spread", ZEROS, guess.shape[-1:])
        if config.spread_hidden:
            by_cell = tokens.reshape(*guess.shape[:2], guess.shape[2] // config.patch, -1, config.dim)
            by_cell = by_cell.repeat(config.patch, 2).repeat(config.patch, 3)
            contrast = jnp.log(jnp.abs(jax.lax.stop_gradient(guess)) + _FAINT)
            mlp = Mlp(config.spread_hidden, guess.shape[-1], out_init=ZEROS, name="prior_spread_by_token")
            log_spread += mlp(jnp.concatenate([by_cell, contrast - np.log(2 * _FAINT)], -1))
        return jnp.broadcast_to(
            _FIRST_SPREAD * jnp.exp(jnp.clip(log_spread, -_SPREAD_RANGE, _SPREAD_RANGE)), guess.shape
        )

    def latents(self, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        if not self.config.prior_skip:
            return latents
        return latents - sigma * cond.extra_by_frame["guess"].flow(latents, sigma)[0]

    def flow(self, flow: jax.Array, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        if not self.config.prior_skip:
            return flow
        expected, deviation = cond.extra_by_frame["guess"].flow(latents, sigma)
        return expected + deviation * flow
