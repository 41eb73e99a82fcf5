import dataclasses
import random
import signal
import time

import chex
import numpy as np
import pytest

from tests import jobs, runs
from tests.paper import load_config
from wc_jax.cli.main import main
from wc_jax.training.objectives.objective import Objective
from wc_jax.weights import bundle

STEPS = 40


@pytest.mark.slow
def test_a_run_that_is_killed_preempted_and_out_of_space_ends_like_one_left_alone(training_set, tmp_path):
    settings = runs.SMALL | {"data": training_set, "steps": STEPS, "batch_size": 2, "sample_every": 0, "seed": 2}
    settings |= {"checkpoint_every": 4, "keep_steps": "(6,)", "ema.decay": 0.99, "ema.start": 14}
    log = tmp_path / "log"
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"

    def start(workdir, changes=(), log=log, **environment):
        return runs.start([runs.stage(2, "mini", workdir, **settings | dict(changes))], log, **environment)

    def saved():
        return max(runs.saved_steps(broken), default=0)

    runs.finish(start(whole, {"profile_step": 2}), log)
    assert list(whole.glob("tensorboard/plugins/profile/*/*"))
    assert {"tflops_per_device", "data_seconds", "step_seconds"} <= runs.logged(whole)[-1].keys()

    for moment in (lambda: saved() and list(broken.glob("checkpoints/*tmp*")), lambda: saved() >= 16):
        runs.wait_for(moment, process := start(broken))
        time.sleep(random.Random(saved()).uniform(0, 0.1) * (saved() >= 16))
        process.kill()
        process.wait()
    before = saved()
    process = start(broken, log=None, FILE_SIZE_LIMIT="20000")  # The limit would cut a log short too.
    output = process.communicate(timeout=900)[0].decode()
    assert process.returncode == 1, output[-3000:]
    assert output.count("a checkpoint could not be saved") == 1
    assert saved() == before
    runs.wait_for(lambda: saved() > before, process := start(broken))
    process.send_signal(signal.SIGTERM)
    assert f"saved step {saved() if process.wait() else None};" in runs.finish(process, log, status=143)
    runs.finish(start(broken), log)

    assert sorted(path.name for path in (broken / "checkpoints").iterdir())[1:] == [str(STEPS), "6"]
    for step in (6, STEPS):
        chex.assert_trees_all_equal(runs.checkpoint(broken, step), runs.checkpoint(whole, step))
    for key in ("loss", "val_loss"):
        assert [row.get(key) for row in runs.logged(broken)] == [row.get(key) for row in runs.logged(whole)]
    assert "holds another run (seed is 2, not 7)" in runs.finish(start(broken, {"seed": 7}), log, status=1)

    main(["convert", str(whole), "--out", str(tmp_path / "ema")])
    main(["convert", str(whole), "--step", "6", "--live", "--out", str(tmp_path / "early")])
    chex.assert_trees_all_equal(bundle.load(tmp_path / "ema").params, bundle.load(broken / "model").params)
    chex.assert_trees_all_equal(bundle.load(tmp_path / "early").params, runs.checkpoint(whole, 6)["params"])


def test_a_gradient_that_is_not_finite_changes_neither_weights_nor_optimizer():
    config = dataclasses.replace(load_config(2, "tiny"), steps=3)
    objective = Objective(lambda key, batch: None, lambda params, batch, _: ((params["w"] * batch).sum(), {}))
    batches = [np.full((4, 2), value, np.float32) for value in (1, np.nan, 1)]
    run = jobs.minimise(config, objective, {"w": np.ones(2, np.float32)}, batches.__getitem__, devices=4)
    first, second, third = ((state.params, state.opt_state) for state in run.states)
    chex.assert_trees_all_equal(second, first)
    assert (third[0]["w"] < first[0]["w"]).all()
