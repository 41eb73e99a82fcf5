"""`StateSpec`: all that is needed, besides weights, to run the state model and the depth head."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.game import Game
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.depth_head import DepthConfig, DepthHead
from wc_jax.models.state.state_model import Estimate, KVCaches, StateModel, StateModelConfig

TrackingMode = Literal["auto", "steady", "plain", "uncorrected"]
"""How a client keeps its position.

With `steady`, walls and players stop it, and the state model's corrections glide. `plain` is the paper's filter, with
the state bundle's own settings. `uncorrected` is `steady` without the state model. `auto` is `plain` for a state bundle
with the paper's settings, such as the authors', and `steady` for any other.
"""

_WALL_CELLS = 64


@dataclasses.dataclass(frozen=True)
class Tracking:
    """How a client turns estimates into its position. The defaults are the paper's."""

    place_weight: float = 0.5  # The place head's weight in the complementary filter.
    anchor_at_start: bool = True  # The place head's error on frame 0 is subtracted from all later places.
    gain: float = 1.0  # How far each block's extrapolated end moves towards the filter's.
    wall_cells: int = 0  # Cells along each side of the floor plan that it makes from depth. With 0, no wall stops it.
    solid_players: bool = False  # Whether it also slides around where it expects the others to be.
    steady: bool = False  # Whether corrections are gated and glide, and an idle view stays out of its own context.
    dead_zone: float = 0.75  # If it is steady, this many body widths of disagreement count as the state model's noise.
    turns_at_once: bool = False  # Whether a tick's whole turn comes before its first push. Only format 1 has that.

    def in_mode(self, mode: TrackingMode) -> "Tracking":
        """Returns these settings as a `mode` changes them."""
        if mode == "plain" or (mode == "auto" and self == Tracking()):
            return self
        cells = self.wall_cells or _WALL_CELLS
        steady = dataclasses.replace(self, wall_cells=cells, solid_players=True, steady=True, turns_at_once=False)
        return dataclasses.replace(steady, gain=0.0) if mode == "uncorrected" else steady


@dataclasses.dataclass(frozen=True)
class StateConfig:
    """The part of a spec that an experiment chooses."""

    state_model: StateModelConfig = dataclasses.field(default_factory=StateModelConfig)
    depth_head: DepthConfig = dataclasses.field(default_factory=DepthConfig)
    tracking: Tracking = dataclasses.field(default_factory=Tracking)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateSpec(StateConfig):
    """A state config together with its game, its latent shape [H, W, C] and the place head's cells of the maps."""

    game: Game
    latent_shape: tuple[int, int, int]
    video_per_latent: int = 4
    cells: CellTable

    def _modules(self) -> tuple[StateModel, DepthHead]:
        state_model = StateModel(self.state_model, self.cells, len(self.game.maps))
        return state_model, DepthHead(self.depth_head, self.video_per_latent)

    def read(self, params: Params, *inputs: object, **options: object) -> tuple[Estimate, KVCaches]:
        """Calls the `StateModel` with `inputs` and `options`, and returns its estimate and its KV caches."""
        apply: Callable = self._modules()[0].apply
        return apply({"params": params["state_model"]}, *inputs, **options)

    def log_depth(self, params: Params, latents: jax.Array, triples: np.ndarray | None = None) -> jax.Array:
        """Returns the log depth [n, V, rows, columns] of the video frames in each of n latent frames.

        Those are the middle frames of `triples` [n, 3], which index `latents` [F, H, W, C]. By default they are all F.
        """
        apply: Callable = self._modules()[1].apply
        return apply({"params": params["depth_head"]}, latents, triples)

    def depth(self, params: Params, latents: jax.Array, triples: np.ndarray | None = None) -> jax.Array:
        """Returns the exponential of `log_depth`, in u."""
        return jnp.exp(self.log_depth(params, latents, triples))

    @property
    def depth_grid(self) -> tuple[int, int]:
        """The rows and columns of a depth map."""
        return self.latent_shape[0] * self.depth_head.scale, self.latent_shape[1] * self.depth_head.scale

    def init_params(self, key: jax.Array) -> Params:
        """Returns freshly initialised weights of the state model and the depth head."""
        game = self.game
        state_model, depth_head = self._modules()
        latents = jnp.zeros((1, *self.latent_shape))
        ticks = jnp.zeros((1, self.video_per_latent * game.substeps, len(game.state_model_buttons) + 3))
        return {
            "state_model": state_model.init(key, latents, ticks, 0)["params"],
            "depth_head": depth_head.init(key, latents)["params"],
        }

    def param_shapes(self) -> Params:
        """Returns the shapes and dtypes of the weights, without allocating them."""
        return jax.eval_shape(self.init_params, jax.random.key(0))
