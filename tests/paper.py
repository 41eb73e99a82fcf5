"""The `paper` configs and their inputs, as shapes."""

import functools
import runpy
from pathlib import Path

import jax
import numpy as np

from wc_jax.cli.plan import spec_for
from wc_jax.client.window import remembered
from wc_jax.files import parse
from wc_jax.game import COUNTER_STRIKE
from wc_jax.training import distill, flow, loop
from wc_jax.training.batches import MemoryWindow
from wc_jax.training.config import DistillConfig, FlowConfig
from wc_jax.world.frames import Controls, Frames, Seat, Window, take
from wc_jax.world.table import PlayerTable, with_history

CONFIGS = Path(__file__).parents[1] / "experiments" / "configs"
PROMPT = np.zeros((1, 512, 4096), np.float32)


def load_config(stage, preset="paper"):
    settings = runpy.run_path(str(CONFIGS / f"stage{stage}.py"))["get_config"](preset).to_dict()
    return parse(settings, DistillConfig if stage == 4 else FlowConfig, "config")


def windows(size, frames):
    def array(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct((size, frames, *shape), dtype)

    controls = Controls(
        array(4, 11), array(4, 2), array(4, dtype=np.int32), array(5, dtype=np.int32), array(2), array(16, 16)
    )
    players = PlayerTable(array(10, 6), array(10, 16, 14), array(10, dtype=np.int32))
    seat = Seat(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size,), (size, 10), (size,))))
    return Window(seat, Frames(array(24, 42, 48), controls, array(4, 4), players, array(10, dtype=bool)))


def memory_windows(size, recent):
    def one(window):
        frames = window.frames.replace(players=with_history(COUNTER_STRIKE, window.frames.players))
        block = remembered(take(frames, slice(1, 5)), 1)
        return MemoryWindow(window.replace(frames=frames), block, jax.numpy.ones((4, 12, 21), bool))

    return jax.eval_shape(jax.vmap(one), windows(size, recent + 5))


def steps(config):
    """Each of a stage's compiled functions, with its state, of which the first part is updated, and its batch."""
    spec, batch = spec_for(config), windows(config.batch_size, config.frames)
    if config.stage == 4:
        teacher = spec_for(load_config(2))
        judge = teacher.param_shapes()
        state = jax.eval_shape(functools.partial(distill.initial_state, config), spec.param_shapes(), judge)
        student, critic = distill.updates(config, distill.generator_roles(spec, teacher, teacher, PROMPT))
        return [(student, (state.student, judge, judge), batch), (critic, (state.critic, state.student.params), batch)]
    state = jax.eval_shape(functools.partial(loop.initial_state, config), spec.param_shapes())
    step = functools.partial(loop.train_step, config, flow.objective(spec, config.loss, PROMPT))
    batches = [batch] + [memory_windows(config.batch_size, config.memory.recent)] * (config.memory.share > 0)
    return [(step, (state,), batch) for batch in batches]
