"""The sizes and settings of each preset's generator, state model and depth head."""

import dataclasses

from wc_jax.diffusion.schedule import Schedule
from wc_jax.models.autoencoders.patches import PatchAutoencoder
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.inputs import ConditioningConfig
from wc_jax.models.spec import ModelConfig, SamplingConfig
from wc_jax.models.state.depth_head import DepthConfig
from wc_jax.models.state.spec import StateConfig, Tracking
from wc_jax.models.state.state_model import StateModelConfig
from wc_jax.world.field import FieldConfig

PAPER = ModelConfig(schedule=Schedule(round_timesteps=True))
"""The released model."""

PAPER_FAST = dataclasses.replace(
    PAPER,
    conditioning=ConditioningConfig(rays_in_distillation=True, history_in_training=True),
    schedule=dataclasses.replace(PAPER.schedule, steps=(1000,)),
    sampling=SamplingConfig(opening_blocks=0, prefill_every=4),
)
"""The released model in one step, with a carried KV cache. It is distilled on exactly what its clients see."""

PAPER_NOSCENE = dataclasses.replace(
    PAPER,
    generator=GeneratorConfig(signal_hidden=0, ray_hidden=0),
    conditioning=ConditioningConfig(clip_turns=True, field_on_context=True),
    sampling=SamplingConfig(bank=0, context_level=0.0),
)
"""The paper's model without the modules of scene state, as stages 1 and 2 train it."""

MINI = ModelConfig(
    generator=GeneratorConfig(
        dim=192,
        heads=3,
        ffn_dim=704,
        layers=6,
        patch=1,
        freq_dim=64,
        text_dim=0,
        control_hidden=64,
        weapon_dim=2,
        adaln_rank=16,
        signal_hidden=0,  # Doom has neither blinding flashes nor scopes.
        ray_hidden=512,
        injector_hidden=128,
        ray_features=128,
        gaussian_head=True,
        from_scratch=True,
        remat=False,
        unroll=True,
    ),
    # A model this small cannot tell where it is from the image, so its rays say so. The rest turns off the quirks.
    conditioning=ConditioningConfig(
        ray_anchor="extent",
        round_inputs=False,
        field_on_context=True,
        rays_in_distillation=True,
        history_in_training=True,
    ),
    sampling=SamplingConfig(recent=4, opening_blocks=0),
)
"""The paper's generator at a few million weights, with rays that are anchored in the map and a Gaussian head."""

MINI_AUTOENCODER = PatchAutoencoder(size=(120, 160), video_per_latent=1, patch=20, channels=64)

MINI_NOSCENE = MINI.sampled(bank=0)

MINI_TWO_STEPS = dataclasses.replace(MINI, schedule=Schedule(steps=(1000, 250)))

MINI_ONE_STEP = dataclasses.replace(MINI, schedule=Schedule(steps=(600,)))
"""`mini` in one step. At 1000 its head passes no noise to its output, and it takes noise to draw a texture."""

MINI_FAST = MINI_ONE_STEP.sampled(prefill_every=4)

MINI_GPU = dataclasses.replace(
    MINI,
    generator=dataclasses.replace(
        MINI.generator,
        dim=768,
        heads=12,
        ffn_dim=3072,
        layers=13,
        freq_dim=256,
        control_hidden=256,
        adaln_rank=32,
        ray_hidden=2048,
        ray_features=256,
        unroll=False,
    ),
    sampling=dataclasses.replace(MINI.sampling, recent=12),
)
"""`MINI` at about 100M weights, with the paper's window, for pictures of 320 x 240."""

MINI_GPU_AUTOENCODER = dataclasses.replace(MINI_AUTOENCODER, size=(240, 320))

DOOM = ModelConfig(
    generator=GeneratorConfig(
        dim=96,
        heads=2,
        ffn_dim=256,
        layers=2,
        patch=1,
        freq_dim=64,
        text_dim=0,
        control_hidden=64,
        control_history=2,
        weapon_dim=1,
        adaln_rank=16,
        signal_hidden=0,
        ray_hidden=64,
        injector_hidden=16,
        injector_block=0,
        map_cells=128,
        recall_hidden=32,
        body_image=True,
        prior_skip=True,
        spread_hidden=48,
        from_scratch=True,
        dtype="float32",
        remat=False,
        unroll=True,
    ),
    # A model this small cannot tell where it is from the image, so its rays say so.
    conditioning=ConditioningConfig(
        field=FieldConfig(absolute_teams=True),
        ray_anchor="extent",
        round_inputs=False,
        field_on_context=True,
        rays_in_distillation=True,
        history_in_training=True,
    ),
    # Without much noise on the context, a player who stands still copies its own errors until they grow.
    sampling=SamplingConfig(recent=4, opening_blocks=0, retrieval="first", context_level=500.0, solver_steps=8),
)

DOOM_AUTOENCODER = PatchAutoencoder(size=(120, 160), video_per_latent=1, patch=20, channels=96)

DOOM_NOSCENE = DOOM.sampled(bank=0)

DOOM_DEATHMATCH = dataclasses.replace(
    DOOM,
    generator=dataclasses.replace(
        DOOM.generator,
        dim=128,
        ffn_dim=320,
        layers=3,
        injector_hidden=0,
        body_poses=True,
        recall_in_order=True,
        dtype="bfloat16",
    ),
)
"""`DOOM` for deathmatches. Its DiT is larger, as it draws the weapon. It has no field, which the priors make idle."""

TINY = dataclasses.replace(
    DOOM,
    generator=dataclasses.replace(
        DOOM.generator,
        dim=48,
        ffn_dim=96,
        ray_hidden=16,
        map_cells=32,
        image_cells=4,
        recall_hidden=8,
        spread_hidden=8,
        unroll=False,
    ),
)

MODELS = {
    "paper": PAPER,
    "paper_fast": PAPER_FAST,
    "paper_noscene": PAPER_NOSCENE,
    "mini": MINI,
    "mini_two_steps": MINI_TWO_STEPS,
    "mini_one_step": MINI_ONE_STEP,
    "mini_fast": MINI_FAST,
    "mini_noscene": MINI_NOSCENE,
    "mini_gpu": MINI_GPU,
    "doom": DOOM,
    "doom_noscene": DOOM_NOSCENE,
    "doom_deathmatch": DOOM_DEATHMATCH,
    "tiny": TINY,
}

DOOM_STATE = StateConfig(
    StateModelConfig(
        window=5,
        encoder_channels=(48, 48, 64, 64),
        encoder_strides=(1, 1, 2, 2),
        dim=96,
        layers=1,
        heads=4,
        action_dim=16,
        action_layers=1,
        action_heads=2,
        grid_channels=(48, 32),
        body=(256, 128),
        embeddings=(4, 32, 8),
        stage_hidden=128,
    ),
    DepthConfig(width=48, blocks=1, half_blocks=1, channels=48, readout_width=48, scale=2),
    # The generator draws whichever camera it is given, so any steady error in the estimate would add up block by block.
    # On generated video, 95% of the estimates are within the dead zone.
    Tracking(anchor_at_start=False, gain=0.08, dead_zone=5.0),
)
