"""The settings of a training run. `experiments/configs/` fills them in; the defaults are the paper's."""

import dataclasses
import math
from typing import Literal

from wc_jax.client.scene import MemoryRule
from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, even_steps
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import AutoencoderConfig
from wc_jax.models.conditions import FieldMode
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.models.state.spec import StateConfig
from wc_jax.parallel.mesh import MeshShape

SYNTHETIC = "synthetic"

INPUTS = "data", "init", "teacher", "critic"
"""The keys that name a run's training set and starting bundles."""

MAY_CHANGE = (
    *("fsdp", "sequence", "accumulate", "gather_student", "deterministic"),
    *("model.generator.remat", "model.generator.remat_keeps", "model.generator.splash_block"),
    *("log_every", "validate_every", "val_batches", "checkpoint_every", "sample_every", "keep_steps"),
    *("profile_step", "wandb", "scoring"),
    *("recipe", "synthetic_game", *INPUTS),
)
"""The keys that may differ when a run is resumed. Inputs are identified by hash, so only their paths may change."""


@dataclasses.dataclass(frozen=True)
class ModuleRates:
    """Learning rates of the modules that later stages add. With 0, a module trains at the main rate."""

    state_injector: float = 0.0
    observer_signals: float = 0.0
    ray_embedding: float = 0.0
    state_tokens: float = 0.0
    priors: float = 0.0


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The settings of one model's optimizer: AdamW or Muon, gradient clipping and the learning-rate schedule."""

    lr: float = 2.8e-5
    module_lrs: ModuleRates = dataclasses.field(default_factory=ModuleRates)
    muon_lr: float = 0.0  # If set, some matrices train with Muon instead of AdamW:
    muon_modules: tuple[Literal["blocks", "ray_embedding"], ...] = ("blocks",)  # those of these modules, but adaLN's.
    b1: float = 0.0
    b2: float = 0.999
    weight_decay: float = 0.01
    clip: Literal["global", "per_group"] = "global"  # To norm 1. A group is an added module or the backbone.
    warmup_steps: int = 0
    decay_share: float = 0.0  # The last fraction of the run, over which all rates fall linearly to 0.

    def __post_init__(self) -> None:
        if min(self.lr, self.muon_lr, self.weight_decay, self.warmup_steps, *vars(self.module_lrs).values()) < 0:
            raise ValueError("lr, muon_lr, module_lrs, weight_decay and warmup_steps must not be negative")
        if not (0 <= self.b1 < 1 and 0 <= self.b2 < 1 and 0 <= self.decay_share <= 1):
            raise ValueError("b1, b2 and decay_share must be between 0 and 1")


@dataclasses.dataclass(frozen=True)
class EmaConfig:
    """The settings of the exponential moving average (EMA) of the weights."""

    decay: float = 0.0  # With 0, no EMA is kept and the live weights are exported.
    start: int = 0  # Until this many steps are done, the EMA is a copy of the weights.

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ValueError("decay must be at least 0 and below 1")


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The settings of the flow-matching loss of stages 1 to 3."""

    timestep_weight: bool = True  # Weights each frame's loss by a bell curve around timestep 500.
    foreground_gain: float = 0.0  # How much more a near player's cells weigh. A far one's gain is three times this.
    context_levels: tuple[float, float] = (0.0, 0.0)  # The range of timesteps to which teacher forcing noises context.

    def __post_init__(self) -> None:
        if not 0 <= self.context_levels[0] <= self.context_levels[1] <= NUM_TRAIN_TIMESTEPS:
            raise ValueError(f"context_levels must be a low and a high timestep, from 0 to {NUM_TRAIN_TIMESTEPS}")


@dataclasses.dataclass(frozen=True)
class MemoryConfig:
    """The settings of memory windows: a teammate's block follows frame 0, and was chosen for the last block."""

    share: float = 0.0  # The fraction of the steps that train on memory windows.
    recent: int = 12  # Frames between the memory and the target. Short windows have none.

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1 or self.recent < 0:
            raise ValueError("share must be between 0 and 1, and recent must not be negative")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The settings of low-rank adapters (LoRA) on the layers' attention and feed-forward matrices."""

    rank: int = 0  # With more than 0, only the adapters train, and any weights that the stage adds,
    also_trains: tuple[str, ...] = ()  # and these modules.

    def __post_init__(self) -> None:
        if not 0 <= self.rank <= 1024:
            raise ValueError("rank must be between 0 and 1024")
        if self.also_trains and not self.rank:
            raise ValueError("also_trains needs a rank above 0, without which every module trains")


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How `wc-jax ablate` scores a run, and the control that it compares it with. Training ignores these settings."""

    control: str = ""
    field: FieldMode = "on"
    scene: MemoryRule | Literal["off"] = "on"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings that all training runs share."""

    stage: Literal[1, 2, 3, 4, "state"]
    recipe: str = ""  # The config file's name and its preset, as they were typed.
    data: str  # A training set, `shipped:rounds`, or `synthetic` for random data.
    # The game whose shapes synthetic data has. `deathmatch-320` has pictures of 320 x 240.
    synthetic_game: Literal["counter-strike", "doom", "deathmatch", "deathmatch-320"] = "counter-strike"
    steps: int
    batch_size: int
    seed: int = 0
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    ema: EmaConfig = dataclasses.field(default_factory=EmaConfig)

    fsdp: int = 0  # Devices that share one copy of the weights; 0 for all.
    sequence: int = 0  # Devices that share one sample's tokens; 0 for as few as leave no device idle.
    accumulate: int = 0  # Microbatches over which each step accumulates its gradient; 0 for as few as fit.
    deterministic: bool = False  # On GPUs, uses only operations that repeat bit for bit, which are slower.
    log_every: int = 10
    validate_every: int = 500  # With 0, no validation.
    val_batches: int = 1  # Batches of held-out windows in each validation.
    checkpoint_every: int = 500  # With 0, a checkpoint is saved every quarter of an hour.
    keep_steps: tuple[int, ...] = ()  # Checkpoints that are made and kept, besides the last two.
    profile_step: int = 0  # The step after which three steps are profiled; 0 for none.
    wandb: str = ""  # A Weights & Biases project to log to as well, as PROJECT or ENTITY/PROJECT.

    def __post_init__(self) -> None:
        for key in ("steps", "batch_size", "log_every", "val_batches"):
            if getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1, not {getattr(self, key)}")
        for key in ("seed", "fsdp", "sequence", "accumulate", "validate_every", "checkpoint_every"):
            if getattr(self, key) < 0:
                raise ValueError(f"{key} must not be negative, and is {getattr(self, key)}")

    @property
    def title(self) -> str:
        """The run's name in messages and in the progress bar."""
        return "The state model" if self.stage == "state" else f"Stage {self.stage}"

    def mesh_shape(self, devices: int) -> MeshShape:
        """Returns this run's mesh on that many devices. The state model's samples are too small to be split."""
        heads = self.model.generator.heads if isinstance(self, StageConfig) else 1
        layout = {"fsdp": self.fsdp, "sequence": self.sequence, "accumulate": self.accumulate or 1}
        return MeshShape.choose(devices, batch_size=self.batch_size, heads=heads, **layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateRunConfig(RunConfig):
    """The settings of a run that trains the state model and the depth head."""

    stage: Literal["state"] = "state"
    model: StateConfig = dataclasses.field(default_factory=StateConfig)
    cell_size: tuple[float, float, float] = (256.0, 256.0, 64.0)  # The sides of a map cell, in u.
    depth_frames: int = 4  # The depth head trains on this many latent frames at the end of each window.
    latent_noise: float = 0.15  # The highest sigma to which the input latents are noised.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageConfig(RunConfig):
    """The settings that the generator's four stages share."""

    stage: Literal[1, 2, 3, 4]
    init: str = ""  # A bundle to start from.
    frozen: tuple[str, ...] = ()  # Modules that neither train nor get adapters, such as "controls" or "blocks/ffn".
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    frames: int  # Latent frames in a window.
    short_share: float = 0.0  # The first fraction of the run, whose windows are just frame 0 and one block.
    detach_first: float = 0.0  # The fraction of windows whose frame 0 is replaced by some earlier frame.
    weighted_clips: bool = False  # Draws clips with more players in view more often, and every map equally.
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    memory: MemoryConfig = dataclasses.field(default_factory=MemoryConfig)
    sample_every: int = 1000  # With 0, no sample videos.
    scoring: Scoring = dataclasses.field(default_factory=Scoring)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frames <= self.model.block or (self.frames - 1) % self.model.block:
            raise ValueError(f"frames must be 1 plus whole blocks of {self.model.block}, not {self.frames}")
        if not (0 <= self.short_share <= 1 and 0 <= self.detach_first <= 1):
            raise ValueError("short_share and detach_first must be between 0 and 1")
        if (views := self.model.generator.views) > 1 and self.batch_size % (views * (self.accumulate or 1)):
            raise ValueError("batch_size must be a multiple of accumulate times model.generator.views")
        if self.detach_first and not self.model.conditioning.history_in_training:
            raise ValueError("detach_first needs model.conditioning.history_in_training")
        if self.memory.share and views > 1:
            raise ValueError("joint views have no memory, so memory.share must be 0")
        if self.memory.share and self.memory.recent % self.model.block:
            raise ValueError(f"memory.recent must be a multiple of a block's {self.model.block} frames")
        steps = self.model.schedule.steps
        if steps[0] <= NUM_TRAIN_TIMESTEPS // 2 or list(steps) != sorted(set(steps), reverse=True):
            count = steps[0] if len(steps) == 1 and steps[0] <= 8 else len(steps)
            example = str(even_steps(count)).replace(" ", "")
            raise ValueError(
                f"model.schedule.steps lists timesteps that fall from {NUM_TRAIN_TIMESTEPS} or a little less, "
                f'so {count} step(s) are "{example}"'
            )

    def spec(self, game: Game, autoencoder: AutoencoderConfig) -> ModelSpec:
        """Returns the spec of the model that this run trains on that game, in that autoencoder's latents."""
        return ModelSpec(
            **vars(self.model),
            stage=self.stage,
            game=game,
            latent_shape=autoencoder.latent_shape,
            video_per_latent=autoencoder.video_per_latent,
        )

    @property
    def loaded_frames(self) -> int:
        """The number of latent frames that are loaded for a window of full length."""
        return self.frames

    @property
    def last_frames(self) -> int:
        """The number of latent frames in the windows on which the run ends."""
        return 1 + self.model.block if self.short_share == 1 else self.frames


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowConfig(StageConfig):
    """The settings of stages 1 to 3, which train with flow matching."""

    loss: LossConfig = dataclasses.field(default_factory=LossConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillConfig(StageConfig):
    """The settings of stage 4, which distils the generator with DMD and self forcing."""

    teacher: str = ""  # A stage-2 bundle.
    critic: str = ""  # A stage-2 bundle to start the critic from; the teacher if empty.
    critic_optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    generator_every: int = 5  # The student is updated once in this many steps, and the critic in each.
    score_shift: float = 0.0  # The shift of the teacher's and critic's timesteps; 0 for `model.schedule.shift`.
    random_exit: bool = True  # A rollout stops at a random denoising step, not the last. Only that step learns.
    # Rollouts attend to all of their frames, as the release's did. Otherwise they slide their window as clients do.
    growing_cache: bool = True
    lead_frames: int = 0  # The most latent frames that a sliding rollout generates before the window of its loss.
    # Whether each device rolls out with a whole copy of the student, as a client does. `auto` does so if it fits.
    gather_student: Literal["auto", "on", "off"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generator_every < 1 or self.score_shift < 0:
            raise ValueError("generator_every must be at least 1, and score_shift must not be negative")
        if self.growing_cache and self.memory.share:
            raise ValueError("a growing cache has no memory, so memory.share needs growing_cache=False")
        if self.growing_cache and self.model.carries_cache:
            raise ValueError("model.sampling.prefill_every is a rule of the sliding window, so set growing_cache=False")
        if self.lead_frames < 0 or self.lead_frames % self.model.block:
            raise ValueError(f"lead_frames must be whole blocks of {self.model.block}, not {self.lead_frames}")
        if self.lead_frames and (self.growing_cache or not self.model.conditioning.history_in_training):
            raise ValueError("lead_frames needs growing_cache=False and model.conditioning.history_in_training")

    @property
    def loaded_frames(self) -> int:
        return self.frames + self.lead_frames

    @property
    def rollout_steps(self) -> float:
        """The mean number of denoising steps for a block of a training rollout."""
        count = len(self.model.schedule.steps)
        return (1 + count) / 2 if self.random_exit else count

    @property
    def generator_updates(self) -> int:
        """The number of times that the student is updated in the whole run."""
        return math.ceil(self.steps / self.generator_every)
