import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.parity.cases import arrays, cases, player_table
from wc_jax.client import closed_loop, tracker, view_geometry
from wc_jax.client.depths import DepthCache
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.depth_head import DepthConfig, neighbour_indices
from wc_jax.models.state.spec import StateSpec
from wc_jax.models.state.state_model import MOVE_UNIT, StateModelConfig
from wc_jax.weights.torch_names import import_state_network
from wc_jax.world import extrapolation, visibility
from wc_jax.world.frames import take
from wc_jax.world.table import by_latent_frame, video_angles, with_history

ONE_CELL = CellTable((256.0, 256.0, 64.0), ((0, 0, 0, 0),))


def cell_table(case):
    rows = np.column_stack([case["in_cell_map"], case["in_cell_ijk"]])
    return CellTable(tuple(case.config.cell_size), tuple(map(tuple, rows.tolist())))


def state_model(case):
    names = "dim", "layers", "heads", "window", "action_dim", "action_layers", "action_heads"
    config = StateModelConfig(**{name: getattr(case.config, name) for name in names})
    spec = StateSpec(state_model=config, game=GAME, latent_shape=(24, 42, 48), cells=cell_table(case))
    return spec, arrays(
        {"state_model": import_state_network(case.weights(), spec.param_shapes()["state_model"], case.path)}
    )


@cases("state_address")
def test_address(case):
    table = cell_table(case)
    address = (case["in_cell"], case["in_sub_cell"], case["in_offset"])
    case.check("out_position", table.decode(*address))
    case.check("out_cell_origin", table.origins)
    case.check("out_cell_mask", table.on_map(np.arange(case.config.num_maps)))
    case.check("out_sub_cell_centre", table.sub_cell_centres)
    case.check("out_offset_bound", table.offset_bound)
    *encoded, listed = table.encode(case["in_map_id"], case["out_position"])
    for name, value in zip(("in_cell", "in_sub_cell", "in_offset"), encoded, strict=True):
        case.check(name, value)
    assert listed.all()


@cases("state_model")
def test_state_model(case):
    spec, params = state_model(case)
    estimate, _ = jax.jit(spec.read)(params, case.latents("in_latents"), case["in_controls"], case.config.map_id)
    case.check("out_displacement", estimate.move / MOVE_UNIT)
    case.check("out_cell_logits", estimate.cell_logits)
    case.check("out_sub_cell_logits", estimate.sub_cell_logits)
    case.check("out_offset", estimate.offset)
    case.check("out_place", estimate.place)


@cases("state_reader")
def test_state_reader(case):
    spec, params = state_model(case)
    latents = case.latents("in_latents")
    ticks = case["in_controls"]
    track = case["in_start"][None]
    estimates = []
    reader = jax.jit(tracker.start, static_argnums=0)(
        spec, params, latents[:1], ticks[:1], case.config.map_id, track[0]
    )
    read = jax.jit(functools.partial(tracker.read, spec))
    for start in range(1, len(latents), 4):
        reader, estimate = read(params, reader, latents[start : start + 4], ticks[start : start + 4])
        track = np.concatenate([track, tracker.locate(spec, reader, estimate, track[-1])])
        estimates.append(estimate)
    case.check("out_position", track)
    case.check("out_place", np.concatenate([[track[0] - reader.bias], *(e.place for e in estimates)]))
    case.check("out_displacement", np.concatenate([e.move for e in estimates]) / MOVE_UNIT, rows=np.s_[1:])


@cases("depth_head")
def test_depth_head(case):
    c = case.config
    latents = case.latents("in_latents")
    config = DepthConfig(c.width, c.blocks, c.half_blocks, c.latent_channels, c.readout_width)
    spec = StateSpec(depth_head=config, game=GAME, latent_shape=latents.shape[1:], cells=ONE_CELL)
    params = arrays({"depth_head": import_state_network(case.weights(), spec.param_shapes()["depth_head"], case.path)})
    case.check("out_log_depth", jax.jit(spec.log_depth)(params, latents))


def test_paper_size_has_the_released_parameter_counts():
    cells = CellTable(ONE_CELL.size, tuple((0, i, 0, 0) for i in range(1860)))
    shapes = StateSpec(game=GAME, latent_shape=(24, 42, 48), cells=cells).param_shapes()
    readout = {name: shapes["depth_head"].pop(name) for name in list(shapes["depth_head"]) if name.startswith("net_")}
    trees = shapes["state_model"], shapes["depth_head"], readout
    assert [sum(math.prod(x.shape) for x in jax.tree.leaves(t)) for t in trees] == [349_467_194, 44_199_600, 208_132]


@cases("player_filter")
def test_filter(case):
    start = case["in_start"]
    places = case["in_place"]
    moves = case.config.unit * case["in_displacement"]
    track = extrapolation.complementary_filter(start, moves[1:], places[1:] - places[0] + start, case.config.weight)
    case.check("out_position", np.concatenate([[start], track]))


def table_and_angles(states, case):
    """The table, and each video frame's yaw and pitch [T, P]."""
    substeps = case["in_substeps"].swapaxes(0, 1)
    valid = case["in_substep_valid"].swapaxes(0, 1)
    table = player_table(states, substeps, valid, np.zeros(valid.shape[:2]))
    turns = np.concatenate([np.zeros((1, states.shape[1], 2), np.float32), *table.turns(GAME)[1:].swapaxes(1, 2)])
    return table, *video_angles(GAME, table.states.yaw[0], table.states.pitch[0], turns)


@cases("player_extrapolation")
def test_extrapolation(case):
    assert np.allclose(case.config.speed_table, GAME.movement.speeds)
    start = case["in_start"]
    table, yaw, pitch = table_and_angles(np.broadcast_to(start, (case["in_substeps"].shape[1], *start.shape)), case)

    def run(own, yaw):
        body = extrapolation.initial_kinematics(GAME, own.states[0], take(own.ticks, 0))._replace(position=jnp.zeros(3))
        return extrapolation.extrapolate(
            GAME, body, jax.tree.map(lambda x: jax.lax.collapse(x[1:], 0, 2), own.ticks), yaw[1:]
        )

    body, path = jax.jit(jax.vmap(run, 1))(table, yaw)
    case.check("out_yaw", yaw.T)
    case.check("out_pitch", pitch.T)
    case.check("out_displacement", path, rows=np.s_[:, 1:])
    case.check("out_velocity", body.velocity)
    case.check("out_hold", body.held)
    case.check("out_flight", body.flight)


@cases("player_closed_loop")
def test_closed_loop(case):
    """Here each client extrapolates itself, so the release's one table is made of their messages."""
    c = case.config
    recorded = case["in_states"].swapaxes(0, 1)
    table = with_history(GAME, table_and_angles(recorded, case)[0])
    start = recorded[0, c.client_slot, :3]
    places = case["in_place"]
    moves = MOVE_UNIT * case["in_displacement"]
    track = extrapolation.complementary_filter(start, moves[1:], places[1:] - places[0] + start, 0.5)
    tracks = case["in_published"]
    last = case["in_last_published"]
    tracks[c.client_slot] = np.concatenate([[start], track])
    last[c.client_slot] = len(track)
    case.check("out_position", tracks[c.client_slot, :-4])

    plan = jax.jit(functools.partial(closed_loop.extrapolate_block, GAME))
    for slot in c.client_slots:
        own = take(table, np.s_[:, slot])
        body = extrapolation.initial_kinematics(GAME, own.states[0], take(own.ticks, 0))
        cameras = own.states[:1].camera(GAME)
        for block, s in enumerate(range(1, len(own.weapons), 4)):
            frames = np.arange(4 * s - 3, 4 * s + 13)
            alive = recorded[frames, slot, 5] > 0.5
            if s - 1 > last[slot]:  # It has fallen silent, so it stays where its last message ended.
                case.check("out_table_xyz", np.tile(body.position, (alive.sum(), 1)), (block, slot, frames[alive]))
                continue
            body = body._replace(position=tracks[slot, s - 1]) if block else body
            body, column = plan(body, (own.history.yaw[s - 1], own.history.pitch[s - 1]), take(own, np.s_[s : s + 4]))
            case.check("out_table_xyz", column.path.reshape(16, 3)[alive], (block, slot, frames[alive]))
            if slot == c.client_slot:
                target = column.states.camera(GAME)
                known = closed_loop.move_cameras(GAME, cameras, tracks[slot, :s])
                cameras = jnp.concatenate([cameras, target])
                case.check("out_cameras_predicted", cameras, np.s_[block, : s + 4])
                case.check("out_cameras_known", np.concatenate([known, target]), np.s_[block, : s + 4])


@cases("player_ztest")
def test_depth_test(case):
    views = (case["in_c2w"], case["in_depth"])
    points = case["in_points"]
    live = case["in_live"]
    visible = jax.vmap(functools.partial(visibility.visible_players, GAME))(*views, points - (0, 0, 40)) & live
    centre = jax.vmap(functools.partial(visibility.clearance, GAME))(*views, points)
    case.check("out_visible", visible)
    case.check("out_valid", visible | (live & ~np.isnan(centre)))
    case.check("out_centre_visible", live & (centre > -case.config.margin))
    case.check("out_centre_valid", live & ~np.isnan(centre))


@cases("player_visibility")
def test_visibility(case):
    c = case.config
    log_depth = case["in_log_depth"]
    table, yaw, pitch = table_and_angles(case["in_states"].swapaxes(0, 1), case)
    angles = (by_latent_frame(np.asarray(angle[:, c.client_slot]), 4) for angle in (yaw, pitch))
    views = view_geometry.from_table(GAME, c.client_slot, table, *angles)

    def depth_of(numbers, triples):
        """The stand-in for the depth head. A latent frame is its own number."""
        before, own, after = numbers[triples.T]
        bias = c.first_bias * (before == own) + c.last_bias * (after == own)
        return jnp.exp(jnp.asarray(log_depth)[own] + bias[:, None, None, None])

    @functools.partial(jax.jit, static_argnums=2)
    def judge(depths, s, opening):
        block = s + jnp.arange(4)
        first_depth, depth = depths.seen(alone=opening)
        ahead = take(views, block)
        seen = take(views, jnp.maximum(s + jnp.arange(-c.recent, 0), 0))
        after = depths.add(depth_of, block)
        return after, {
            "first": view_geometry.visible(GAME, take(views, slice(1)), first_depth),
            "recent": view_geometry.visible(GAME, seen, depth),
            "target": view_geometry.visible(GAME, ahead, view_geometry.reproject_depth(GAME, seen, depth, ahead)),
            "retest": view_geometry.visible(GAME, ahead, depth_of(block, neighbour_indices(4))),
            "kept": view_geometry.visible(GAME, ahead, after.recent[-4:]),
        }

    views = jax.tree.map(jnp.asarray, views)
    depths = DepthCache.start(depth_of, jnp.zeros(1, int), recent=c.recent, block=4)
    for s in range(1, len(log_depth), 4):
        if s == c.block_start:
            _, late = judge(depths, s, False)
            want = by_latent_frame(case["out_visible"].T, 4).any(1)
            np.testing.assert_array_equal(late["first"], want[:1])
            np.testing.assert_array_equal(np.concatenate([late["recent"], late["target"]]), want[s - c.recent : s + 4])
            np.testing.assert_array_equal(late["retest"], case["out_retest_visible"].T.reshape(4, 4, -1).any(1))
        depths, early = judge(depths, s, True)
        case.check("out_early_generated", early["first"], np.s_[:1])
        case.check("out_early_target", early["target"], np.s_[s - 1 : s + 3])
        case.check("out_early_generated", early["kept"], np.s_[s : s + 4])
