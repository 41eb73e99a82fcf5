"""Stage 4, from stage 3, with stage 2 or 2s as teacher and first critic. By default they are published or shipped.

    python experiments/stage4_distill.py --config=experiments/configs/stage4.py:mini --workdir=runs/stage4

docs/distillation.md says what to expect of that, and `wc-jax plan` gives the hours of `paper`.
"""

from ml_collections import ConfigDict

from wc_jax.training import config_files

recipes = config_files.beside(__file__, "recipes")

PRESETS = {
    "paper": "the released model's run",
    "paper_noscene": "the same without scene state",
    "paper_lora": "adapters for the student and the critic, for one GPU",
    "paper_fast": "the released model to one step, with a carried KV cache; it has not been run",
    "paper_fast_lora": "the same with adapters, for one GPU",
    "mini": "the paper's run in miniature",
    "mini_noscene": "the same without scene state",
    "mini_two_steps": "`mini`, distilled to two steps",
    "mini_one_step": "`mini`, distilled to one step",
    "mini_gpu": "`mini` with 100M weights at 320 x 240, for one GPU",
    "mini_fast": "the recipe of `paper_fast` in miniature",
    "doom": "the recipe of the shipped `doom`, to one step",
    "doom_deathmatch": "the same for deathmatches",
    "doom_noscene": "the same without scene state",
    "tiny": "a shrunken run that checks an installation",
}


def _paper(preset: str) -> ConfigDict:
    model = "paper_noscene" if preset.endswith("_noscene") else "paper"
    config = config_files.base_config(4, model, data="", steps=600, batch_size=64, frames=41, seed=20260912)
    config.optimizer.lr = 2e-6
    config.critic_optimizer.lr = 4e-7
    config.ema.update(decay=0.99, start=200)
    config.update(log_every=5, checkpoint_every=0, validate_every=50, sample_every=100, weighted_clips=True)
    config.teacher = config_files.published("2")
    if model == "paper":
        config.init = config_files.published("3")
    if preset.startswith("paper_fast"):
        config.model = config_files.model_of("paper_fast")
        config.update(init=config_files.published("4"), teacher=config_files.published("2s"))
        _with_carried_cache(config)
    if preset.endswith("_lora"):
        config = recipes.with_lora(config, steps=600)
        config.optimizer.update(lr=2e-5, b1=0.0)
        config.critic_optimizer.lr = 2e-5
    return config


def _with_carried_cache(config: ConfigDict) -> None:
    config.update(frames=17, lead_frames=24, growing_cache=False)  # The loss is on one prefill's four blocks.
    config.memory.share = 0.5


def _mini(preset: str) -> ConfigDict:
    config = recipes.in_miniature(_paper(preset), preset, steps=160)
    # The critic's rate is high enough to follow a student that moves in every second step.
    config.update(growing_cache=False, generator_every=2, teacher="")
    rate = recipes.LARGE_RATE if preset == "mini_gpu" else 1.0
    config.optimizer.update(lr=5e-5 * rate, muon_lr=0.0, b1=0.5, warmup_steps=0)
    config.critic_optimizer.update(lr=3e-4 * rate, b1=0.9, b2=0.99, decay_share=0.5)
    config.ema.update(decay=0.9, start=0)
    config.update(log_every=10, validate_every=80, checkpoint_every=80, sample_every=0)
    if len(config.model.schedule.steps) <= 2:  # These students begin blurred, which shows only under little noise.
        config.update(score_shift=2.0, random_exit=False)
        config.optimizer.lr = 1e-4
    if preset == "mini_fast":
        _with_carried_cache(config)
    if preset != "mini_gpu":
        config.update(init="shipped:mini/stage3", teacher="shipped:mini/teacher")
        config.update(batch_size=4, accumulate=1, val_batches=8)
    return config


def _doom(preset: str) -> ConfigDict:
    config = config_files.base_config(
        4, preset, data="shipped:rounds", steps=100, batch_size=4, frames=9, detach_first=0.5
    )
    config.update(init="shipped:stage3", teacher="shipped:stage2s", seed=4, growing_cache=False)
    config.memory.recent = 4
    config.update(checkpoint_every=100, sample_every=100, validate_every=50, val_batches=8)
    # Blur shows only under little noise, where the paper's shift of 5 has teacher and critic look least.
    config.update(score_shift=1.0, generator_every=2)
    # The critic sees only what a client would show. At these rates, a random exit makes four steps worse.
    config.random_exit = False
    # The student follows the difference of two scores, so any jitter of the critic's weights is noise in its gradient.
    config.critic_optimizer.update(lr=3e-4, b1=0.9, b2=0.99, decay_share=0.3)
    # The priors learn the sharpness. A DiT would add it again to its own context, until a still view lost its colours.
    config.optimizer.update(lr=1e-5, b1=0.5, b2=0.99, decay_share=0.5)
    config.optimizer.module_lrs.priors = 2e-4
    config.ema.decay = 0.9
    config.model.schedule.steps = (1000,)
    config.model.sampling.context_level = 250.0  # One step draws little noise of its own, and paint is read better.
    if preset == "doom_deathmatch":
        config.update(data="", init="", teacher="", synthetic_game="deathmatch")
        # At 1000 the model ignores its noise, and draws the paints' mean. A little lower, the noise chooses a paint.
        config.model.schedule.steps = (750,)
    if preset == "tiny":
        config.update(init="", teacher="", steps=11, frames=5, val_batches=1)
    return config


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    if preset.startswith("paper"):
        return _paper(preset)
    return _mini(preset) if preset.startswith("mini") else _doom(preset)
