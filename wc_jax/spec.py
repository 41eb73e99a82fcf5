"""`ModelSpec`: all that is needed, besides weights, to run a generator."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from wc_jax.diffusion.schedule import Schedule
from wc_jax.errors import InputError
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.models import generator
from wc_jax.models.conditioner import BODY_DETAILS, FIELD_CHANNELS, RAY_DETAILS, Conditions
from wc_jax.models.config import GeneratorConfig
from wc_jax.models.layers import Params
from wc_jax.world.field import FieldConfig
from wc_jax.world.tokens import FEATURES


@dataclasses.dataclass(frozen=True)
class Conditioning:
    """How a window becomes the generator's input. The defaults are the released model's, quirks included."""

    field: FieldConfig = dataclasses.field(default_factory=FieldConfig)
    ray_anchor: Literal["window", "map"] = "window"  # Rays are relative to a camera of the window, or to the map.
    ray_unit: float = 420.0
    clip_turns: bool = False  # To 20 degrees in a video frame.
    round_inputs: bool = True  # Positions, cameras and controls, to bfloat16.
    field_on_context: bool = False  # Under teacher forcing. A cache write always has the field.
    rays_in_distillation: bool = False
    history_in_training: bool = False  # Without it, the field sums turns over the window and ignores the pitch limit.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a client generates a block."""

    recent: int = 12  # Latent frames of context, besides frame 0.
    opening_blocks: int = 6  # These see the whole round so far, with rays anchored at frame 0.
    bank: int = 64  # Own entries that a client keeps. A model without scene state has 0.
    context_level: float = 16.0  # The timestep to which context is noised.
    solver_steps: int = 20  # Of UniPC, until the model is distilled.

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
    conditioning: Conditioning = dataclasses.field(default_factory=Conditioning)
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    sampling: Sampling = dataclasses.field(default_factory=Sampling)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelConfig):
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
        return self.stage >= 3

    @property
    def distilled(self) -> bool:
        return self.stage == 4

    @property
    def denoising_steps(self) -> int:
        return len(self.schedule.steps) if self.distilled else self.sampling.solver_steps

    @property
    def token_grid(self) -> tuple[int, int]:
        return self.latent_shape[0] // self.generator.patch, self.latent_shape[1] // self.generator.patch

    def init_params(self, key: jax.Array) -> Params:
        frames = self.generator.views, 1
        controls, tokens = (*frames, VIDEO_PER_LATENT), (*frames, *self.token_grid)
        given = Conditions(
            buttons=jnp.zeros((*controls, len(self.game.buttons))),
            turns=jnp.zeros((*controls, 2)),
            weapon=jnp.zeros(controls, int),
            signals=jnp.zeros((*frames, 5), int),
            rays=jnp.zeros((*tokens, 6 + RAY_DETAILS * self.generator.ray_details)),
            field=jnp.zeros((*tokens, FIELD_CHANNELS)),
            prompt=jnp.zeros((1, 1, self.generator.text_dim)),
            players=(jnp.zeros((*frames, 1, FEATURES + len(self.game.field_buttons))), jnp.zeros((*frames, 1), int)),
            bodies=jnp.zeros((*tokens, 1, BODY_DETAILS)),
        )
        latents = jnp.zeros((*frames, *self.latent_shape))
        return generator.init_params(self.generator, len(self.game.weapons), key, latents, given)

    def param_shapes(self) -> Params:
        return jax.eval_shape(self.init_params, jax.random.key(0))
