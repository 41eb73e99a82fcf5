import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

from tests import paper
from wc_jax.cli.main import main
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.made_up import windows
from wc_jax.system.files import differences
from wc_jax.training import ablation
from wc_jax.training.feeding import sampling
from wc_jax.training.feeding.stand_ins import assumed_spec
from wc_jax.training.objectives import distill, flow

ABLATIONS = paper.CONFIGS / "ablations"
NAMES = sorted(path.stem for path in ABLATIONS.glob("*.py"))
PRIORS_ROWS = {"priors", "no_recall", "no_body_image", "no_prior_skip", "no_priors"}
read = functools.cache(lambda name, preset: ablation.read(ABLATIONS, name, preset).config)


def names_for(preset):
    return [name for name in NAMES if preset in ("doom", "tiny") or name not in PRIORS_ROWS]


@pytest.mark.parametrize("preset", ["paper", "mini", "doom", "tiny"])
def test_every_row_differs_from_its_control_and_has_parents_that_exist(preset):
    for name in names_for(preset):
        config = read(name, preset)
        changes = differences(*map(dataclasses.asdict, (config, read(config.scoring.control, preset))), ("recipe",))
        assert bool(changes) != (name == config.scoring.control or (name, preset) == ("window_rays", "paper")), name
        while config.init.startswith("ablation:"):
            parent = read(config.init.removeprefix("ablation:").partition("@")[0], preset)
            assert parent.stage in (config.stage - 1, config.stage)
            config = parent
        assert config.init.startswith(("shipped:", "hf://")) or config.model.generator.from_scratch, name


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paper", "mini", "doom"])
def test_every_row_traces(preset):
    trained = {dataclasses.replace(read(name, preset), scoring=None, recipe="") for name in names_for(preset)}
    assert len(trained) >= 10
    for config in trained:
        spec = assumed_spec(config)
        key = jax.random.key(0)
        prompt = paper.PROMPT[:, :10] if preset == "paper" else None
        made_up = functools.partial(windows, spec.game, spec.clock, spec.latent_shape, size=4, frames=config.frames)
        batch = paper.windows(4, config.frames) if preset == "paper" else jax.eval_shape(made_up)
        if spec.distilled:
            judge = dataclasses.replace(spec, stage=2)
            params = spec.param_shapes()
            dmd = distill.Distillation.of_generators(config, spec, judge, judge, prompt)
            _, grads = jax.eval_shape(dmd.generator_gradients, params, params, distill.Frozen(params), batch, 0)
            assert grads == params
            continue
        objective = flow.objective(spec, config.loss, prompt)
        draws = jax.eval_shape(objective.draw, key, batch)
        assert jax.eval_shape(objective.loss, spec.param_shapes(), batch, draws)[0].shape == ()


@pytest.mark.slow
def test_joint_views_show_the_same_moment_at_the_same_noise_level(training_set):
    config = read("joint_attention", "tiny")
    batch = next(sampling.stage_batches(config, TrainingSet.open(training_set), range(4), 1)(0))
    np.testing.assert_array_equal(*np.split(batch.frames.players.states.position, 2))
    np.testing.assert_array_equal(
        *np.split(flow.draw(assumed_spec(config), config.loss, jax.random.key(0), batch).indices, 2)
    )
    assert (batch.info.slot[:2] != batch.info.slot[2:]).all()
    assert (batch.frames.players.states.position[0] != batch.frames.players.states.position[1]).any()


def test_a_row_of_the_priors_refuses_a_preset_that_has_none(tmp_path):
    with pytest.raises(SystemExit, match="--preset: paper has no priors"):
        main(["ablate", "no_recall", "--preset", "paper", "--out", str(tmp_path / "out")])


def test_an_unknown_name_gets_the_list(tmp_path):
    with pytest.raises(SystemExit, match=r"corse_field: is not in .* choose from coarse_field, control"):
        main(["ablate", "corse_field", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_baseline_its_control_and_their_parent_train_once(training_set, tmp_path, capsys, monkeypatch):
    options = (
        f"--preset tiny --training-set {training_set} --set steps=8 --set sample_every=0 --seconds 1 --stretches 2"
    )
    main(command := ["ablate", "joint_attention", "field_off", *options.split(), "--out", str(tmp_path)])
    models = {path: path.stat().st_mtime_ns for path in tmp_path.glob("**/model")}
    assert sorted(path.parent.parent.name for path in models) == ["control", "joint_attention", "stage1"]
    table = capsys.readouterr().out.split("\n\n")[-2:]
    assert "control has not learnt to draw players" in table[-1]
    main(command)
    assert models == {path: path.stat().st_mtime_ns for path in tmp_path.glob("**/model")}
    assert capsys.readouterr().out.split("\n\n")[-2:] == table
    rows = json.loads((tmp_path / "comparison.json").read_text())
    for name in ("joint_attention", "field_off"):
        gap = rows[name]["psnr"]["value"] - rows["control"]["psnr"]["value"]
        assert rows[name]["difference"]["psnr"]["value"] == pytest.approx(gap)
        assert gap != 0

    unedited = ablation.read
    monkeypatch.setattr(ablation, "read", lambda *given: unedited(*given[:-1], [*given[-1], "seed=7"]))
    with pytest.raises(SystemExit, match=r"holds another run \(seed is 0, not 7"):
        main(command)
