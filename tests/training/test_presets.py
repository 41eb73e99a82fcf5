import dataclasses
import operator

import jax
import pytest
from flax.traverse_util import flatten_dict

from tests.paper import load_config
from wc_jax.training.stand_ins import assumed_spec
from wc_jax.weights import bundle

KEYS = "steps", "batch_size", "frames", "optimizer.lr", "optimizer.clip", "ema.decay", "ema.start", "seed"
AUTHORS = {
    ("1", "paper"): (34_000, 256, 21, 1e-5, "global", 0, 0, 20260714),
    ("1", "paper_long"): (6000, 256, 41, 1e-5, "global", 0, 0, 20260714),
    ("2", "paper"): (25_000, 64, 41, 2.8e-5, "global", 0.999, 300, 20260829),
    ("2s", "paper"): (5000, 64, 41, 2.8e-5, "per_group", 0.999, 300, 20260902),
    ("3", "paper"): (5000, 64, 41, 2.8e-5, "per_group", 0.999, 300, 20260902),
    ("3", "paper_noscene"): (5000, 64, 41, 2.8e-5, "per_group", 0.999, 300, 20260901),
    ("4", "paper"): (600, 64, 41, 2e-6, "global", 0.99, 200, 20260912),
    ("4", "paper_noscene"): (600, 64, 41, 2e-6, "global", 0.99, 200, 20260912),
}

SIZES = """
    steps batch_size frames short_share detach_first memory.recent model.sampling.recent model.generator.dim
    model.generator.heads model.generator.ffn_dim model.generator.layers model.generator.patch model.generator.freq_dim
    model.generator.control_hidden model.generator.weapon_dim model.generator.adaln_rank model.generator.signal_hidden
    model.generator.ray_hidden model.generator.injector_hidden
"""
TRAINING_FROM_SCRATCH = "optimizer critic_optimizer ema model.generator.from_scratch"
NO_EFFECT_ON_RESULTS = """
    data synthetic_game init teacher inherits log_every validate_every val_batches checkpoint_every sample_every
    keep_steps accumulate model.generator.remat model.generator.unroll
"""
QUIRKS_OF_THE_RELEASE = """
    model.schedule.round_timesteps model.conditioning.round_inputs model.conditioning.field_on_context
    model.conditioning.rays_in_distillation model.conditioning.history_in_training model.conditioning.clip_turns
    model.sampling.opening_blocks
"""
DEPARTURES = {
    "model.generator.text_dim",
    "model.conditioning.ray_anchor",
    "model.generator.ray_features",
    "model.generator.gaussian_head",
}


@pytest.mark.parametrize(("stage", "preset"), AUTHORS)
def test_the_papers_presets_have_the_authors_values(stage, preset):
    assert operator.attrgetter(*KEYS)(load_config(stage, preset)) == AUTHORS[stage, preset]


@pytest.mark.parametrize("preset", ["mini", "mini_gpu"])
@pytest.mark.parametrize("stage", ["1", "2", "2s", "3", "4"])
def test_mini_departs_from_the_paper_only_in_its_prompt_its_rays_and_its_head(stage, preset):
    mini, paper = (flatten_dict(dataclasses.asdict(load_config(stage, name)), sep=".") for name in (preset, "paper"))
    free = f"{SIZES} {TRAINING_FROM_SCRATCH} {NO_EFFECT_ON_RESULTS} {QUIRKS_OF_THE_RELEASE}".split()
    if stage in ("1", "2"):  # No client runs these.
        free += ["model.sampling.bank", "model.sampling.context_level"]
    changed = {key for key in mini if mini[key] != paper[key]}
    assert {key for key in changed if key not in free and key.split(".")[0] not in free} == DEPARTURES


def test_mini_gpu_has_about_100_million_weights_at_320_by_240():
    spec = assumed_spec(load_config(3, "mini_gpu"))
    assert sum(x.size for x in jax.tree.leaves(spec.param_shapes())) == pytest.approx(100e6, rel=0.1)
    assert spec.token_grid == (240 // 20, 320 // 20)


@pytest.mark.parametrize(
    ("name", "stage", "preset"),
    [("stage4", "4", "doom"), ("stage3", "3", "doom"), ("stage2s", "2s", "doom")],
)
def test_a_shipped_bundle_is_what_its_preset_makes(name, stage, preset):
    config = load_config(stage, preset)
    shipped = bundle.load(f"shipped:{name}")
    assert {key: getattr(shipped.spec, key) for key in vars(config.model)} == vars(config.model)
    assert all(shipped.provenance[key] == getattr(config, key) for key in ("steps", "batch_size", "seed"))
