import ast
import collections
import dataclasses
import operator
import runpy

import jax
import pytest
from flax.traverse_util import flatten_dict

from tests.paper import CONFIGS, load_config
from wc_jax.system.files import differences
from wc_jax.training.config_files import read_config
from wc_jax.training.feeding.stand_ins import assumed_spec
from wc_jax.weights import bundle

AUTHORS = """
    stage preset        steps batch_size frames optimizer.lr optimizer.clip ema.decay ema.start seed     validate_every
    1     paper         34000 256        21     1e-5         'global'       0         0         20260714 1000
    1     paper_long    6000  256        41     1e-5         'global'       0         0         20260714 1000
    2     paper         25000 64         41     2.8e-5       'global'       0.999     300       20260829 1000
    2s    paper         5000  64         41     2.8e-5       'per_group'    0.999     300       20260902 1000
    3     paper         5000  64         41     2.8e-5       'per_group'    0.999     300       20260902 1000
    3     paper_noscene 5000  64         41     2.8e-5       'per_group'    0.999     300       20260901 1000
    4     paper         600   64         41     2e-6         'global'       0.99      200       20260912 50
    4     paper_noscene 600   64         41     2e-6         'global'       0.99      200       20260912 50

    stage preset        weighted_clips loss.foreground_gain loss.context_levels memory.share memory.recent keep_steps
    1     paper         False          0                    0,0                 0            12            ()
    1     paper_long    False          0                    0,0                 0            12            ()
    2     paper         True           2                    0,0                 0            12            20000,
    2s    paper         True           2                    0,0                 0.8          32            ()
    3     paper         True           2                    16,32               0.8          12            ()
    3     paper_noscene True           2                    0,0                 0            12            ()

    stage preset        optimizer.module_lrs.state_injector optimizer.module_lrs.observer_signals
    2     paper         1.4e-3                              0
    2s    paper         1.4e-3                              1.98e-4
    3     paper         1.4e-3                              1.98e-4
    4     paper         0                                   0

    stage preset        optimizer.module_lrs.ray_embedding
    2s    paper         1e-4
    3     paper         1e-4
    4     paper         0

    stage preset        critic_optimizer.lr generator_every random_exit score_shift weighted_clips log_every
    4     paper         4e-7                5               True        0           True           5
    4     paper_noscene 4e-7                5               True        0           True           5

    stage preset        model.conditioning.clip_turns model.generator.ray_hidden model.sampling.context_level
    1     paper         True                          0                          0
    1     paper_long    True                          0                          0
    2     paper         True                          0                          0
    2s    paper         False                         3072                       16
    3     paper         False                         3072                       16
    3     paper_noscene True                          0                          0
    4     paper         False                         3072                       16
    4     paper_noscene True                          0                          0
"""
IN_EVERY_STAGE = {"optimizer.b1": 0, "optimizer.b2": 0.999, "optimizer.weight_decay": 0.01, "optimizer.warmup_steps": 0}
IN_EVERY_STAGE |= {"optimizer.decay_share": 0, "optimizer.muon_lr": 0, "short_share": 0, "detach_first": 0}
IN_EVERY_STAGE |= {"model.schedule.shift": 5, "model.schedule.steps": (1000, 750, 500, 250), "lora.rank": 0}
IN_EVERY_STAGE |= {"model.generator.dim": 3072, "model.generator.layers": 30, "model.generator.dtype": "bfloat16"}
FOR_ADAPTERS = "lora", "optimizer", "critic_optimizer", "ema", "steps", "batch_size", "init", "recipe"
FOR_SPEED = (
    *("recipe", "init", "teacher", "frames", "lead_frames", "growing_cache", "memory.share", "model.schedule.steps"),
    *("model.sampling.prefill_every", "model.sampling.opening_blocks", "model.conditioning.rays_in_distillation"),
    "model.conditioning.history_in_training",
)

SIZES = """
    steps batch_size frames short_share detach_first memory.recent model.sampling.recent model.generator.dim
    model.generator.heads model.generator.ffn_dim model.generator.layers model.generator.patch model.generator.freq_dim
    model.generator.control_hidden model.generator.weapon_dim model.generator.adaln_rank model.generator.signal_hidden
    model.generator.ray_hidden model.generator.injector_hidden
"""
TRAINING_FROM_SCRATCH = "optimizer critic_optimizer generator_every ema model.generator.from_scratch"
NO_EFFECT_ON_RESULTS = """
    recipe data synthetic_game init teacher log_every validate_every val_batches checkpoint_every sample_every
    keep_steps accumulate model.generator.remat model.generator.unroll
"""
QUIRKS_OF_THE_RELEASE = """
    model.schedule.round_timesteps model.conditioning.round_inputs model.conditioning.field_on_context
    model.conditioning.rays_in_distillation model.conditioning.history_in_training model.conditioning.clip_turns
    model.sampling.opening_blocks growing_cache
"""
DEPARTURES = {
    "model.generator.text_dim",
    "model.conditioning.ray_anchor",
    "model.generator.ray_features",
    "model.generator.gaussian_head",
}


def test_every_paper_preset_has_the_authors_values():
    wanted = collections.defaultdict(IN_EVERY_STAGE.copy)
    for table in AUTHORS.split("\n\n"):
        (_, _, *keys), *rows = (line.split() for line in table.strip().splitlines())
        for stage, preset, *values in rows:
            wanted[stage, preset] |= dict(zip(keys, map(ast.literal_eval, values), strict=True))
    for path in CONFIGS.glob("stage*.py"):
        stage = path.stem.removeprefix("stage")
        for preset in (name for name in runpy.run_path(str(path))["PRESETS"] if name.startswith("paper")):
            config = load_config(stage, preset)
            if preset.endswith(("_lora", "_fast")):  # The authors have neither, and each changes only what it is for.
                base, _, change = preset.rpartition("_")
                both = map(dataclasses.asdict, (config, load_config(stage, base)))
                assert not differences(*both, FOR_ADAPTERS if change == "lora" else FOR_SPEED)
                continue
            values = wanted.pop((stage, preset))
            assert {key: operator.attrgetter(key)(config) for key in values} == values, (stage, preset)
    assert not wanted


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("sta*.py")), ids=lambda path: path.stem)
def test_every_listed_preset_is_a_valid_config(path):
    for preset in runpy.run_path(str(path))["PRESETS"]:
        assert read_config([f"--config={path}:{preset}"]).recipe.endswith(preset)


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
    [
        *[("stage4", "4", "doom"), ("stage3", "3", "doom"), ("stage2s", "2s", "doom")],
        *[("mini/stage3", "3", "mini"), ("mini/teacher", "2s", "mini")],
    ],
)
def test_a_shipped_bundle_is_what_its_preset_makes(name, stage, preset):
    config = load_config(stage, preset)
    shipped = bundle.load(f"shipped:{name}")
    assert {key: getattr(shipped.spec, key) for key in vars(config.model)} == vars(config.model)
    assert all(shipped.provenance[key] == getattr(config, key) for key in ("steps", "batch_size", "seed"))
