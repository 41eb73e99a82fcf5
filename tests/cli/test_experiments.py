import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest

from tests.paper import CONFIGS, load_config
from wc_jax.cli import experiment
from wc_jax.data.dataset import TrainingSet
from wc_jax.training.config_files import read_request
from wc_jax.training.inheritance import from_data, from_parent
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
        (3, {"lora.also_trains": "('head',)"}, "also_trains needs a rank"),
        (3, {"keep_steps": "(5000,)"}, "config.keep_steps: the run has no step 5000"),
        (4, {"model.generator.splash_block": 1000}, "splash_block .* multiple of 128"),
        (4, {"sequence": 3}, "config.sequence: 3 devices to a sample must divide"),
        (4, {"lead_frames": 6}, "lead_frames must be whole blocks of 4"),
        (4, {"lead_frames": 8, "growing_cache": True}, "lead_frames needs growing_cache=False"),
        (4, {"lead_frames": 36}, "config.lead_frames: a training set's clips have 41 frames"),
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


def asked(*overrides, file=f"{CONFIGS}/stage3.py"):
    request = read_request([f"--config={file}:doom", *(f"--config.model.{text}" for text in overrides)])
    return request.config, request.open


def test_a_stage_inherits_what_its_parents_weights_depend_on_unless_it_is_told_otherwise(tmp_path):
    learnt = "conditioning.ray_unit=1600", "generator.map_cells=64"
    parent = asked(*learnt, "sampling.recent=8")[0].model
    assert from_parent(*asked(), parent).model == asked(*learnt)[0].model
    typed = asked("generator.map_cells=128", "conditioning.ray_unit=9")
    assert from_parent(*typed, parent) == typed[0]
    (tmp_path / "mine.py").write_text(f"""
from wc_jax.training import config_files

def get_config(preset):
    config = config_files.load({str(CONFIGS / "stage3.py")!r}, "stage3", preset)
    config.model.generator.map_cells = 128  # As the preset has it.
    return config
""")
    assert from_parent(*asked(file=tmp_path / "mine.py"), parent).model == asked(learnt[0])[0].model


def test_the_data_decide_on_memory_and_on_the_floor_plans_size(training_set):
    data = TrainingSet.open(training_set)
    game = data.manifest.game
    index = data.split("train").index
    usual, _ = asked()
    assert from_data(*asked(), None, game, index) == usual
    larger = index._replace(places=index.places * [1, 3, 3, 1], has_memory=np.zeros_like(index.has_memory))
    fresh = from_data(*asked(), None, game, larger)
    assert (fresh.memory.share, fresh.model.sampling.bank, fresh.model.generator.map_cells) == (0, 0, 3 * 128)
    tuned = from_data(*asked(), usual.model, game, larger)
    assert (tuned.memory.share, tuned.model) == (0, usual.model)


def test_the_printed_config_has_what_the_parent_gives(training_set, version_1, monkeypatch, capsys):
    options = f"--config={CONFIGS}/stage4.py:doom", f"--config.init={version_1}/stage3/model", "--print_config"
    monkeypatch.setattr(sys, "argv", ["stage4_distill.py", *options, f"--config.data={training_set}"])
    experiment.main(None, stage=4, description="")
    dim = bundle.load(version_1 / "stage3/model").spec.generator.dim
    assert dim != load_config(4, "doom").model.generator.dim
    assert f"model.generator.dim = {dim}" in capsys.readouterr().out.splitlines()


def test_a_script_lists_its_presets_and_prints_its_config():
    def said(*options):
        return subprocess.check_output([sys.executable, CONFIGS.parent / "stage2_player_state.py", *options], text=True)

    usage = said("--help")
    assert all(f"{name} " in usage for name in ("stage2.py:paper", "stage2.py:tiny", "stage2s.py:doom"))
    lines = said(f"--config={CONFIGS}/stage2.py:paper", "--config.optimizer.lr=0.5", "--print_config").splitlines()
    assert {"optimizer.lr = 0.5", "model.generator.layers = 30"} <= set(lines)
