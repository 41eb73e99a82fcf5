from pathlib import Path

import chex
import numpy as np
import pytest

from tests.small import states_of
from wc_jax.api import actions
from wc_jax.data import controls
from wc_jax.data.ticks import Ticks
from wc_jax.game import COUNTER_STRIKE, DOOM
from wc_jax.world.controls import Controls
from wc_jax.world.table import by_latent_frame


@pytest.mark.parametrize("game", [DOOM, COUNTER_STRIKE], ids=lambda game: game.name)
@pytest.mark.parametrize("seed", range(3))
def test_actions_are_encoded_as_a_recording_of_them_would_be(game, seed):
    rng = np.random.default_rng(seed)
    names = np.array(game.state_model_buttons)
    held = rng.random((17, len(names))) < 0.3
    turns = rng.uniform(-9, 9, (17, 2)).astype(np.float32)
    weapons = rng.integers(len(game.weapons), size=17)
    live = [
        actions.Action(list(names[down]), pitch=pitch, yaw=yaw, weapon=game.weapons[weapon])
        for down, (pitch, yaw), weapon in zip(held, turns, weapons, strict=True)
    ]
    got, ticks = actions.encode(game, live[1:], Controls(None, None, None, None, None), 4)

    frame = -(-np.arange(1 + 16 * game.substeps) // game.substeps)  # Of each tick.
    states = states_of(np.ones((len(frame), 6)))
    buttons = dict(zip(names.tolist(), held[frame].T, strict=True))
    table = Ticks(
        Path(), 0, 2, np.arange(len(frame)), states, turns[frame] / game.substeps, weapons[frame], None, buttons
    )
    want = controls.player_frames(table, game, 0, 17)
    recorded = [by_latent_frame(rows, 4)[1:] for rows in (want.buttons, want.turns, want.weapons)]
    chex.assert_trees_all_equal([got.buttons, got.turns, got.weapon], recorded)
    np.testing.assert_array_equal(np.concatenate(ticks.columns()), np.concatenate(want.ticks.columns()[1:]))
    np.testing.assert_array_equal(
        got.state_input, controls.state_model_input(table, game, 0, 5, video_per_latent=4)[1:]
    )
