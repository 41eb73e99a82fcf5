import numpy as np
import pytest

from wc_jax.game import DOOM
from wc_jax.world.field import CHANNELS, FieldConfig, player_field
from wc_jax.world.frames import PlayerInfo
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import PlayerTable

COVERAGE, TEAM, CORPSE = map(CHANNELS.index, ("coverage", "team", "corpse"))


def field(states, visible=True, teams=(2, 2, 3, 3), **config):
    frames, players = states.shape[:2]
    table = PlayerTable(
        PlayerState.from_columns(states),
        TickInput.from_columns(np.zeros((frames, players, 4, 7))),
        np.zeros((frames, players), int),
    )
    labels = np.broadcast_to(visible, (frames, players))
    return np.asarray(
        player_field(
            DOOM,
            FieldConfig(**config),
            table,
            labels,
            PlayerInfo(0, np.array(teams), 0),
            weapon_embedding=np.ones((2, 4)),
            grid=(6, 8),
            causal_block=4,
        )
    )


def scene():
    """The client looks along +x at a teammate on its left and an enemy on its right. The last player is behind it."""
    return np.array(
        [[[0, 0, 0, 0, 0, 1], [200, 125, 0, 0, 0, 1], [200, -125, 0, 0, 0, 1], [-200, 0, 0, 0, 0, 1]]], float
    )


def test_players_appear_on_their_side_with_their_team():
    team = field(scene())[0, ..., TEAM]
    assert np.unravel_index(team.argmin(), team.shape) == (3, 1)
    assert np.unravel_index(team.argmax(), team.shape) == (3, 6)


def test_absolute_teams_tell_the_suit_whoever_looks():
    green, red = (field(scene(), teams=(own, 2, 3, 3), absolute_teams=True) for own in (2, 3))
    np.testing.assert_array_equal(red, green)
    np.testing.assert_array_equal(field(scene(), teams=(3, 2, 3, 3))[..., TEAM], -green[..., TEAM])


def test_hidden_players_and_those_behind_leave_no_trace():
    assert not field(scene(), visible=[True, False, False, True]).any()


def test_a_dead_player_leaves_a_corpse_where_it_fell():
    states = np.concatenate([scene(), scene()])
    states[1, 1] = 0
    before, after = field(states, visible=[False, True, False, False])
    assert not before[..., CORPSE].any()
    assert not after[..., COVERAGE].any()
    assert after[..., CORPSE].max(0).argmax() == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_field_ignores_where_and_which_way_the_scene_stands(seed):
    rng = np.random.default_rng(seed)
    states = scene() + rng.normal(0, 20, (1, 4, 6)) * (1, 1, 0, 1, 0, 0)
    angle = rng.uniform(0, 2 * np.pi)
    moved = states + np.array([0, 0, 30, np.degrees(angle), 0, 0])
    moved[..., :2] = states[..., :2] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + (500, -300)
    assert field(states).max() > 0.1
    np.testing.assert_allclose(field(moved), field(states), atol=1e-4)
