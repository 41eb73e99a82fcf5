import numpy as np

from tests.parity.cases import cases
from tests.small import CLOCK
from wc_jax.data import controls, jumps, labels, screen, sight_lines
from wc_jax.data.raycast import Mesh
from wc_jax.data.ticks import MAX_GAP_LOOSE, MAX_GAP_STRICT, Ticks, read_ticks, with_recalled_jumps
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.world.controls import encode_turn
from wc_jax.world.players import PlayerState
from wc_jax.world.table import by_latent_frame


@cases("ticks")
def test_ticks(case):
    c = case.config
    recorded = read_ticks(case.path.with_name(c.parquet), GAME)
    ticks = with_recalled_jumps(recorded, GAME) if c.jump_recall else recorded
    frames = CLOCK.video_frames(c.latent_frames)
    player = controls.player_frames(ticks, GAME, c.start_frame, frames, gap=c.max_gap_ticks)
    case.check("out_takeoffs", jumps.takeoffs(ticks.states.position[:, 2]))
    case.check("out_jump", ticks.held["jump"])
    case.check("out_covered", ticks.covered(controls.frame_ends(GAME, c.start_frame, frames, 4), 4, c.max_gap_ticks))
    case.check("out_team", ticks.team)
    case.check("out_states", player.states.columns())
    case.check("out_buttons", player.buttons)
    case.check("out_view_deltas", np.clip(player.turns, -1, 1) if c.camera_encoding == "clip" else player.turns)
    case.check("out_weapon_ids", player.weapons)
    case.check("out_substeps", player.ticks.columns()[..., :-1])
    case.check("out_substep_valid", player.ticks.valid)
    case.check("out_c2w", player.states[::4].camera(GAME))
    case.check(
        "out_state_controls",
        controls.state_model_input(recorded, GAME, c.start_frame, c.state_latent_frames, video_per_latent=4),
    )


def succeeds(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except controls.MisalignedError:
        return False
    return True


@cases("tick_gate")
def test_tick_gate(case):
    ticks = read_ticks(case.path.with_name(case.config.parquet), GAME)
    starts = case["in_start_frames"]
    latent_frames = case.config.latent_frames
    frames = CLOCK.video_frames(case.config.latent_frames)
    ends = [controls.frame_ends(GAME, start, frames, 4) for start in starts]
    case.check("out_aligned", [ticks.aligned(e, 4, MAX_GAP_LOOSE) for e in ends])
    case.check("out_aligned_strict", [ticks.aligned(e, 4, MAX_GAP_STRICT) for e in ends])
    case.check("out_covered", [ticks.covered(e, 4, MAX_GAP_LOOSE) for e in ends])
    case.check("out_player_ok", [succeeds(controls.player_frames, ticks, GAME, s, frames) for s in starts])
    case.check(
        "out_state_ok",
        [succeeds(controls.state_model_input, ticks, GAME, s, latent_frames, video_per_latent=4) for s in starts],
    )


@cases("turn_encoding")
def test_turn_encoding(case):
    encoded = encode_turn(case["in_degrees"])
    case.check("out_noclip", encoded)
    case.check("out_clip", np.clip(encoded, -1, 1))


@cases("labels")
def test_labels(case):
    def file(prefix):
        return {name.removeprefix(prefix): case[name] for name in case.names() if name.startswith(prefix)}

    c = case.config
    frames = c.start_frame + 2 * np.arange(CLOCK.video_frames(c.latent_frames))
    visible, valid = labels.visibility(file("in_vis_"), frames)
    case.check("out_visible", visible.T)
    case.check("out_valid", valid.T)
    case.check("out_latent_visible", by_latent_frame(visible, 4).any(1))
    case.check("out_latent_valid", by_latent_frame(valid, 4).all(1))
    signals = labels.observer_signals(file("in_flash_"), file("in_scope_"), frames, c.source_frames, video_per_latent=4)
    for name, values in zip(
        ("flash_flag", "flash_valid", "scope_on", "scope_level", "scope_valid"), signals.columns().T, strict=True
    ):
        case.check(f"out_obs_{name}", values)
    case.check("out_tans", labels.tan_half_fov(GAME, signals, case["in_weapon_ids"][::4]))


@cases("sight_lines")
def test_sight_lines(case):
    c = case.config
    ticks = {}
    for slot, present in enumerate(case["in_present"]):
        if present.any():
            states = PlayerState.from_columns(
                np.column_stack([case["in_states"][slot], case["in_alive"][slot]])[present]
            )
            held = {"duck": case["in_duck"][slot][present]}
            ticks[slot] = Ticks(None, c.first_tick, 2, np.flatnonzero(present), states, None, None, None, held)
    end, deaths = sight_lines.round_events(GAME, ticks)
    case.check("out_round_end_tick", c.first_tick + end)
    case.check("out_death_tick", [c.first_tick + deaths[slot] if slot in deaths else -1 for slot in range(10)])

    players = sight_lines.tracks(GAME, ticks, c.source_frames)
    mesh = Mesh(case["in_vertices"], case["in_faces"])
    probes = sight_lines.cast_probes(GAME, mesh, players, c.observer, case["in_scoped"])
    for name in ("projected", "map_clear", "clear"):
        case.check(f"out_{name}", (getattr(probes, name) @ 2 ** np.arange(11)).T)
    made = sight_lines.labels(probes, players.known)
    # The authors' option for one map. It changes only which hidden players are valid, which no model reads.
    doubtful = c.capsule_unknown & ~made["_binary_visible"] & sight_lines.shows(probes.map_clear).T
    case.check("out_visible", made["_binary_visible"])
    case.check("out_valid", made["_binary_eval_valid"] & ~doubtful)
    case.check("out_in_frustum", made["_in_frustum"])
    case.check("out_offscreen", made["_binary_offscreen"])


@cases("screen_labels")
def test_screen_labels(case):
    ticks = read_ticks(case.path.with_name(case.config.parquet), GAME)
    made = screen.flash_labels(case["in_gray"]) | screen.scope_labels(GAME, case["in_gray"], ticks)
    for name in ("lum", "n_hot", "corner_max", "center", "scoped_vis", "attack2", "weapon_id", "level", "ncov"):
        case.check(f"out_{name}", made[name])
