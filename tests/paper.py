"""The `paper` configs and their inputs, as shapes."""

from pathlib import Path

import jax
import numpy as np

from wc_jax.training.config_files import read_config
from wc_jax.world.controls import Controls, ObserverSignals
from wc_jax.world.frames import Frames, PlayerInfo, Window
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import PlayerTable

CONFIGS = Path(__file__).parents[1] / "experiments" / "configs"
PROMPT = np.zeros((1, 512, 4096), np.float32)


def load_config(stage, preset="paper"):
    return read_config([f"--config={CONFIGS}/stage{stage}.py:{preset}"])


def windows(size, frames):
    def array(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct((size, frames, *shape), dtype)

    controls = Controls(
        array(4, 11),
        array(4, 2),
        array(4, dtype=np.int32),
        ObserverSignals(*[array(dtype=np.int32)] * 5),
        array(2),
        array(16, 16),
    )
    states = PlayerState(array(10, 3), array(10), array(10), array(10, dtype=bool))
    ticks = TickInput(array(10, 16, 11), array(10, 16, 2), array(10, 16, dtype=bool))
    players = PlayerTable(states, ticks, array(10, dtype=np.int32))
    info = PlayerInfo(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size,), (size, 10), (size,))))
    return Window(info, Frames(array(24, 42, 48), controls, array(4, 4), players, array(10, dtype=bool)))
