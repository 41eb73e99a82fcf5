import dataclasses
import functools
import subprocess
import sys

import pytest

from tests.paper import CONFIGS
from wc_jax.training.config_files import read_config
from wc_jax.training.inheritance import inherit
from wc_jax.weights import bundle


@pytest.fixture
def train(train, training_set):
    return functools.partial(train, data=training_set)


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        (4, {"stpes": 3}, "stpes.*steps"),
        (4, {"optimizer.rate": 3}, "optimizer.rate"),
        (4, {"steps": "many"}, "steps.*many"),
        (4, {"steps": 0}, "steps must be at least 1"),
        (4, {"model.schedule.steps": 2}, r'2 step\(s\) are "\(1000,500\)"'),
        (4, {"model.schedule.steps": "(500,1000)"}, "timesteps that fall from 1000"),
        (3, {"optimizer.module_lrs.priors": -1e-3}, "module_lrs, .* must not be negative"),
        (3, {"loss.context_levels": "(500,50)"}, "context_levels must be a low and a high timestep"),
        (3, {"loss.context_levels": "(50,5000)"}, "context_levels must be a low and a high timestep"),
        (4, {"sequence": 3}, "config.sequence: 3 devices to a sample must divide"),
        (4, {"preset": "quake"}, "no preset 'quake'"),
        (3, {"model.conditioning.ray_anchor": "sun"}, "model.conditioning.ray_anchor: .*'window', 'map' or 'extent'"),
        (3, {"batch_size": 6}, "4 devices cannot share 6; use a multiple of 4"),
        (3, {"accumulate": 4}, "4 does not divide a device's 2 samples"),
        (
            3,
            {"model.generator.field_channels": "('sped',)"},
            "field_channels has 'sped', but EXTRA_CHANNELS in .* lists only speed",
        ),
        (2, {"model.generator.map_cells": 0}, "body_image and prior_skip need map_cells"),
        (3, {"memory.recent": 8}, "for 4 recent frames, .* prepare it with --recent 8"),
        (3, {"data": "nowhere"}, "nowhere: not a finished training set"),
        (3, {"data": "", "preset": "paper"}, "config.data: no training set is named"),
        (3, {"init": "nowhere"}, "nowhere: not a bundle"),
        (3, {"init": "shipped:stage4"}, "config.init: shipped:stage4 is from stage 4; name a bundle from stage 2 or 3"),
        (4, {"teacher": "shipped:stage3"}, "config.teacher: shipped:stage3 is from stage 3"),
        (4, {"teacher": ""}, "config.teacher: no bundle is named"),
        (3, {"model.generator.dim": 48, "init": "shipped:stage2"}, "config.init: in shipped:stage2, dim is 96, not 48"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(train, tmp_path, stage, settings, message):
    with pytest.raises(SystemExit, match=message) as error:
        train(stage, tmp_path / "run", **settings)
    assert "\n" not in error.value.code
    assert not list(tmp_path.iterdir())


def test_a_bundle_of_another_autoencoder_or_game_is_refused(train, tmp_path):
    found = bundle.load("shipped:stage2")
    autoencoder = found.autoencoder.replace(
        params=found.autoencoder.params | {"mean": 0 * found.autoencoder.params["mean"]}
    )
    spec = dataclasses.replace(found.spec, game=dataclasses.replace(found.spec.game, eye_height=64.0))
    for name, change in ("another autoencoder", {"autoencoder": autoencoder}), ("another game", {"spec": spec}):
        bundle.save(tmp_path / name[8:], dataclasses.replace(found, **change))
        with pytest.raises(SystemExit, match=name):
            train(3, tmp_path / "run", init=tmp_path / name[8:])
    assert not (tmp_path / "run").exists()


def test_a_stage_inherits_what_its_parents_weights_depend_on_unless_it_is_told_otherwise():
    def config(*overrides):
        return read_config([f"--config={CONFIGS}/stage3.py:doom", *(f"--config.model.{text}" for text in overrides)])

    parent = config("conditioning.ray_unit=1600", "generator.map_cells=64", "sampling.recent=8").model
    assert inherit(config(), parent)[1] == {"conditioning.ray_unit": 1600, "generator.map_cells": 64}
    assert inherit(config(), parent)[0].model.conditioning.ray_unit == 1600
    assert inherit(config("generator.map_cells=128", "conditioning.ray_unit=9"), parent)[1] == {}


def test_a_script_lists_its_presets_and_prints_its_config():
    def said(*options):
        return subprocess.check_output([sys.executable, CONFIGS.parent / "stage2_player_state.py", *options], text=True)

    usage = said("--help")
    assert all(f"{name} " in usage for name in ("stage2.py:paper", "stage2.py:tiny", "stage2s.py:doom"))
    lines = said(f"--config={CONFIGS}/stage2.py:paper", "--config.optimizer.lr=0.5", "--print_config").splitlines()
    assert {"optimizer.lr = 0.5", "model.generator.layers = 30"} <= set(lines)
