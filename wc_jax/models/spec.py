"""`ModelSpec`: all that is needed, besides weights, to run a generator."""

import dataclasses
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.diffusion.schedule import Schedule
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.models import generator
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.inputs import ConditioningConfig, Conditions
from wc_jax.world import field
from wc_jax.world.controls import ObserverSignals

_MAX_BANK = 512

Extent = tuple[tuple[float, float, float], tuple[float, float, float]]
"""The lowest and the highest x, y and z at which players have stood on a map."""


@dataclasses.dataclass(frozen=True)
class SamplingConfig:
    """How a client generates a block."""

    recent: int = 12  # Latent frames of context, besides frame 0.
    opening_blocks: int = 6  # These see the whole round so far, with rays anchored at frame 0.
    bank: int = 64  # Entries in a client's local bank. A model without scene state has 0.
    retrieval: Literal["holes", "first"] = "holes"  # The paper's rule, or first sights. See `wc_jax.world.retrieval`.
    context_level: float = 16.0  # The timestep to which context is noised.
    prefill_every: int = 1  # In blocks. Between two prefills a client carries its KV cache, its memory and its anchor.
    solver_steps: int = 20  # UniPC's steps, which are used until the model is distilled.

    def __post_init__(self) -> None:
        if self.solver_steps < 2 or min(self.opening_blocks, self.bank) < 0:
            raise ValueError("solver_steps must be 2 or more, and opening_blocks and bank must not be negative")
        if self.prefill_every < 1:
            raise ValueError(f"prefill_every must be at least 1, not {self.prefill_every}")
        if self.bank > _MAX_BANK:  # A local bank's memory grows with the square of its size.
            raise ValueError(f"bank must be at most {_MAX_BANK}, not {self.bank}")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The part of a spec that an experiment chooses."""

    generator: GeneratorConfig = dataclasses.field(default_factory=GeneratorConfig)
    conditioning: ConditioningConfig = dataclasses.field(default_factory=ConditioningConfig)
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)

    def __post_init__(self) -> None:
        if self.sampling.recent < self.block or self.sampling.recent % self.block:
            raise ValueError(f"sampling.recent must be a positive multiple of a block's {self.block} frames")

    @property
    def block(self) -> int:
        """The number of latent frames in a block."""
        return self.generator.frames_per_block

    @property
    def carries_cache(self) -> bool:
        """Whether its clients carry their KV cache from block to block."""
        return self.sampling.prefill_every > 1

    def sampled(self, **changes: Any) -> Self:
        """Returns a copy with some settings of `sampling` changed. Those given as None stay as they are."""
        given = {key: value for key, value in changes.items() if value is not None}
        return dataclasses.replace(self, sampling=dataclasses.replace(self.sampling, **given))

    @property
    def kept_frames(self) -> int:
        """The most recent frames that any of a client's windows has."""
        return max(self.sampling.recent, self.block * (self.sampling.opening_blocks - 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelConfig):
    """A model's config together with its training stage, its game, and its autoencoder's latent shape and stride."""

    stage: Literal[1, 2, 3, 4]
    game: Game
    latent_shape: tuple[int, int, int]
    video_per_latent: int = 4
    extents: tuple[Extent, ...] = ()  # One for each of the game's maps, if the generator has learnt them.

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(side % self.generator.patch for side in self.latent_shape[:2]):
            raise InputError(f"generator.patch must divide the latent grid {self.latent_shape[:2]}; choose a divisor")
        if len(self.extents) not in (0, len(self.game.maps)):
            raise ValueError(f"extents must have one entry for each of the game's {len(self.game.maps)} maps")
        if self.generator.views > 1 and self.block_causal:
            raise InputError("generator.views: clients generate one view each; set it to 1 from stage 3 on")

    @property
    def clock(self) -> Clock:
        """How the model divides time."""
        return Clock(self.game.fps, self.video_per_latent, self.block)

    @property
    def map_extents(self) -> np.ndarray:
        """`extents` as [maps, 2, 3]. A model that has met no data yet has a square around each map's centre."""
        if self.extents:
            return np.array(self.extents, np.float32)
        feet = np.array([m.centre for m in self.game.maps], np.float32) - [0, 0, self.game.eye_height]
        return (feet[:, None] + self.game.far / 4 * np.array([[-1, -1, 0], [1, 1, 0]])).astype(np.float32)

    @property
    def causal_block(self) -> int | None:
        """The number of latent frames in a block if the model is block-causal, and else None."""
        return self.block if self.block_causal else None

    @property
    def block_causal(self) -> bool:
        """Whether the model generates block by block with a KV cache, and not bidirectionally."""
        return self.stage >= 3

    @property
    def distilled(self) -> bool:
        """Whether DMD has distilled the model to a few denoising steps."""
        return self.stage == 4

    @property
    def denoising_steps(self) -> int:
        """The number of steps that its sampler takes."""
        return len(self.schedule.steps) if self.distilled else self.sampling.solver_steps

    @property
    def token_grid(self) -> tuple[int, int]:
        """The rows and columns of a latent frame's tokens, h x w."""
        return self.latent_shape[0] // self.generator.patch, self.latent_shape[1] // self.generator.patch

    def init_params(self, key: jax.Array) -> Params:
        """Returns freshly initialised weights."""
        frames = self.generator.views, 1
        controls = (*frames, self.video_per_latent)
        tokens = (*frames, *self.token_grid)
        conditions = Conditions(
            buttons=jnp.zeros((*controls, len(self.game.buttons))),
            turns=jnp.zeros((*controls, 2)),
            weapon=jnp.zeros(controls, int),
            signals=ObserverSignals.from_columns(jnp.zeros((*frames, 5), int)),
            rays=jnp.zeros((*tokens, 6)),
            field=jnp.zeros((*tokens, len(field.CHANNELS))),
            prompt=jnp.zeros((1, 1, self.generator.text_dim)),
        )
        conditions = hook_for(self.generator).blank_inputs(conditions, self.game, self.latent_shape[-1])
        latents = jnp.zeros((*frames, *self.latent_shape))
        return generator.init_params(self.generator, len(self.game.weapons), key, latents, conditions)

    def param_shapes(self) -> Params:
        """Returns the shapes and dtypes of the weights, without allocating them."""
        return jax.eval_shape(self.init_params, jax.random.key(0))
