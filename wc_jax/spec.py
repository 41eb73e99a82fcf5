"""`ModelSpec`: all that is needed, besides weights, to run a generator."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from wc_jax.diffusion.schedule import Schedule
from wc_jax.errors import InputError
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.models import generator
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.inputs import ConditioningConfig, Conditions
from wc_jax.models.layers import Params
from wc_jax.world import field
from wc_jax.world.controls import ObserverSignals


@dataclasses.dataclass(frozen=True)
class SamplingConfig:
    """How a client generates a block."""

    recent: int = 12  # Latent frames of context, besides frame 0.
    opening_blocks: int = 6  # These see the whole round so far, with rays anchored at frame 0.
    bank: int = 64  # Entries in a client's local bank. A model without scene state has 0.
    context_level: float = 16.0  # The timestep to which context is noised.
    solver_steps: int = 20  # UniPC's steps, which are used until the model is distilled.

    def __post_init__(self) -> None:
        if (
            self.recent < BLOCK
            or self.recent % BLOCK
            or self.solver_steps < 2
            or min(self.opening_blocks, self.bank) < 0
        ):
            raise ValueError(f"recent must be a multiple of {BLOCK}, solver_steps 2 or more, and nothing negative")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The part of a spec that an experiment chooses."""

    generator: GeneratorConfig = dataclasses.field(default_factory=GeneratorConfig)
    conditioning: ConditioningConfig = dataclasses.field(default_factory=ConditioningConfig)
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelConfig):
    """A model's config together with its training stage, its game and its latent shape [H, W, C]."""

    stage: Literal[1, 2, 3, 4]
    game: Game
    latent_shape: tuple[int, int, int]

    def __post_init__(self) -> None:
        if any(side % self.generator.patch for side in self.latent_shape[:2]):
            raise InputError(f"generator.patch must divide the latent grid {self.latent_shape[:2]}; choose a divisor")
        if self.generator.views > 1 and self.block_causal:
            raise InputError("generator.views: clients generate one view each; set it to 1 from stage 3 on")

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
        controls = (*frames, VIDEO_PER_LATENT)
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
        conditions = hook_for(self.generator).blank_inputs(conditions, self.game)
        latents = jnp.zeros((*frames, *self.latent_shape))
        return generator.init_params(self.generator, len(self.game.weapons), key, latents, conditions)

    def param_shapes(self) -> Params:
        """Returns the shapes and dtypes of the weights, without allocating them."""
        return jax.eval_shape(self.init_params, jax.random.key(0))
