import jax.numpy as jnp
import numpy as np

from tests.parity.cases import cases, player_table
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.models.conditions import round_floats
from wc_jax.models.extensions.field_channels import CoarseField
from wc_jax.world import geometry
from wc_jax.world.field import FieldConfig, player_field
from wc_jax.world.frames import PlayerInfo, concatenate, take
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import History, PlayerTable, by_latent_frame, with_history


def columns(table):
    h = table.history
    return np.concatenate(
        [table.states.columns(), np.stack([h.yaw, h.pitch, h.corpse, h.frames_dead], -1), h.last_alive_at], -1
    )


@cases("player_projection")
def test_projection(case):
    c = case.config
    states = PlayerState.from_columns(case["in_states"])
    heights = PlayerTable(states, TickInput.from_columns(case["in_controls"]), np.zeros(states.shape)).heights(GAME)
    cameras = states[:, c.client_slot].camera(GAME)
    tan_half_fov = (GAME.tan_h, GAME.field_tan_v)
    body, pixels = (
        geometry.project_bodies(cameras, states.position, heights, tan_half_fov, g) for g in (c.grid, c.frame_size)
    )
    case.check("out_c2w", cameras)
    case.check("out_height", heights)
    case.check("out_depth", body.depth)
    case.check("out_radius", body.radius)
    case.check("out_in_front", body.in_front)
    case.check("out_uv", np.stack([body.column, body.row], -1) * body.in_front[..., None])
    case.check("out_boxes", pixels.boxes(GAME.body_width / heights) * body.in_front[..., None])


@cases("player_table")
def test_table(case):
    table = player_table(
        *(case[f"in_{name}"].swapaxes(0, 1) for name in ("states", "substeps", "substep_valid", "weapons"))
    )
    blocks = [with_history(GAME, take(table, slice(1)))]
    for start in range(1, len(table.weapons), 4):  # As a client does.
        blocks.append(with_history(GAME, take(table, slice(start, start + 4)), blocks[-1]))
    case.check("out_table", columns(concatenate(*blocks)))
    case.check("out_table", columns(with_history(GAME, table)))
    case.check("out_controls", table.ticks.columns())
    case.check("out_weapons", table.weapons)
    case.check("out_visible", by_latent_frame(case["in_visible"].T > 0.5, 4).any(1))
    case.check("out_visible_valid", by_latent_frame(case["in_visible_valid"].T > 0.5, 4).all(1))


@cases("player_field")
def test_field(case):
    c = case.config
    rows = jnp.asarray(case["in_table"])
    history = None
    if rows.shape[-1] == 13:
        history = History(rows[..., 6], rows[..., 7], rows[..., 8] > 0.5, rows[..., 9], rows[..., 10:])
    table = PlayerTable(
        PlayerState.from_columns(rows[..., :6]),
        TickInput.from_columns(case["in_controls"]),
        case["in_weapons"],
        history,
    )
    field = player_field(
        GAME,
        FieldConfig(c.confidence_floor, c.visibility_gate),
        round_floats(table) if c.round_inputs_bf16 else table,
        case["in_visible"] > 0.5,
        PlayerInfo(c.client_slot, case["in_team_ids"], 0),
        weapon_embedding=case["state_injector.weapon_embedding.weight"],
        grid=tuple(c.grid),
        causal_block=4 if c.first_frame_alone else None,
    )
    case.check_latents("out_field", CoarseField(c.downsample).field(field)[c.frame_offset :][: c.num_frames])
