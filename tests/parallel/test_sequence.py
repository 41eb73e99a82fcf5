"""Sequence parallelism, through the scripts' own steps, against one device. With momentum, Adam holds the gradient."""

import dataclasses

import jax
import numpy as np
import pytest

from tests import jobs
from tests.paper import load_config
from tests.small import random_params, small_spec, windows
from wc_jax.models.spec import ModelConfig
from wc_jax.parallel import attention, mesh
from wc_jax.training.objectives import distill, flow
from wc_jax.world.frames import take

pytestmark = pytest.mark.slow


def one_step(stage, kernel, devices, **layout):
    """Stage 2 is bidirectional and stage 3 teacher-forced. Stage 4 has both modes, and the cached one."""
    width = 128 if kernel == "splash_interpreted" else 12
    generator = {"dim": 2 * width, "heads": 2, "remat": True, "remat_keeps": "attention" if devices > 1 else "nothing"}
    generator |= {"layers": 1 + (stage != 4), "ray_plan": 0}
    spec = small_spec(stage, generator=generator)
    model = ModelConfig(spec.generator, spec.conditioning, spec.schedule, spec.sampling)
    config = load_config(stage, "tiny")
    rates = dataclasses.replace(config.optimizer, b1=0.5, muon_lr=0.0, lr=0.0)
    config = dataclasses.replace(config, steps=1, batch_size=2, model=model, optimizer=rates, **layout)
    batch = take(windows(5 if kernel == "splash_interpreted" else 9), slice(2))
    with attention.using(kernel):
        if stage != 4:
            objective = flow.objective(spec, config.loss, None)
            return jobs.minimise(config, objective, random_params(spec), lambda _: batch, devices)
        judge = dataclasses.replace(spec, stage=2)
        config = dataclasses.replace(config, critic_optimizer=rates)
        dmd = distill.Distillation.of_generators(config, spec, judge, judge, None, gather_student=devices > 1)
        student, teacher, critic = (random_params(spec, seed) for seed in range(3))
        return jobs.distil(dmd, student, teacher, lambda _: batch, devices, critic)


def gradients(state):
    leaves = jax.tree.leaves_with_path(state)
    return np.concatenate([leaf.ravel() for path, leaf in leaves if ".mu" in jax.tree_util.keystr(path)])


@pytest.mark.parametrize(("stage", "kernel"), [(2, "plain"), (4, "plain"), (3, "splash_interpreted")])
def test_a_step_on_split_sequences_equals_one_devices(monkeypatch, stage, kernel):
    monkeypatch.setattr(mesh, "_MIN_SHARDED_SIZE", 1)
    alone = one_step(stage, kernel, 1)
    split = one_step(stage, kernel, 4, sequence=2)
    assert split.pod.shape == (1, 2, 2)
    assert split.metrics[0] == pytest.approx(alone.metrics[0], rel=1e-4)
    parts = zip(split.states[0], alone.states[0], strict=True) if stage == 4 else [(split.states[0], alone.states[0])]
    for got, want in (map(gradients, part) for part in parts):
        assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
