import dataclasses
import functools
import json

import chex
import pytest

from wc_jax.training import loop
from wc_jax.weights import bundle


@pytest.fixture
def train(train, training_set):
    return functools.partial(train, data=training_set)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        (4, {"stpes": 3}, "stpes.*steps"),
        (4, {"optimizer.rate": 3}, "optimizer.rate"),
        (4, {"steps": "many"}, "steps.*many"),
        (4, {"steps": 0}, "steps must be at least 1"),
        (4, {"preset": "quake"}, "no preset 'quake'"),
        (3, {"model.conditioning.ray_anchor": "sun"}, "model.conditioning.ray_anchor: .*'window' or 'map'"),
        (3, {"batch_size": 6}, "4 devices cannot share 6; use a multiple of 4"),
        (3, {"memory.recent": 8}, "for 4 recent frames .* prepare it with --recent 8"),
        (3, {"data": "nowhere"}, "nowhere: not a finished training set"),
        (3, {"data": "", "preset": "paper"}, "config.data: no training set is named"),
        (3, {"init": "nowhere"}, "nowhere: not a bundle"),
        (3, {"init": "shipped:stage4"}, "config.init: shipped:stage4 is from stage 4; name a bundle from stage 2 or 3"),
        (4, {"teacher": "shipped:stage3"}, "config.teacher: shipped:stage3 is from stage 3"),
        (4, {"teacher": ""}, "config.teacher: no bundle is named"),
        (3, {"preset": "tiny", "init": "shipped:stage2"}, "config.init: in shipped:stage2, dim is 128, not 48"),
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


def test_a_resumed_run_equals_an_uninterrupted_one_and_keeps_its_folder(train, tmp_path, monkeypatch):
    settings = {
        "preset": "tiny",
        "steps": 6,
        "short_share": 1,
        "checkpoint_every": 3,
        "log_every": 1,
        "sample_every": 0,
    }
    train(2, tmp_path / "whole", **settings)

    def interrupted(*arguments, whole=loop.train, **keywords):
        for _, result in zip(range(4), whole(*arguments, **keywords), strict=False):
            yield result
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(loop, "train", interrupted)
        train(2, tmp_path / "resumed", **settings)
    assert not (tmp_path / "resumed" / "model").exists()
    train(2, tmp_path / "resumed", **settings)

    def outcome(name):
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return bundle.load(tmp_path / name / "model").params, [(row["step"], row["loss"]) for row in rows]

    chex.assert_trees_all_equal(outcome("resumed"), outcome("whole"))

    before = contents(tmp_path / "whole")
    train(2, tmp_path / "whole", **settings)
    with pytest.raises(SystemExit, match=r"holds another run \(seed is 2, not 7\)"):
        train(2, tmp_path / "whole", **settings, seed=7)
    assert contents(tmp_path / "whole") == before
