import functools

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline import memory_search
from tests.parity.cases import cases, player_table
from wc_jax.client import window
from wc_jax.data import index
from wc_jax.data.raycast import behind_player
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.training.feeding import sampling
from wc_jax.world import bank, geometry, z_buffers
from wc_jax.world.bank import NOTHING, Entry, LocalBank, MemoryBank
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames, take
from wc_jax.world.players import PlayerState
from wc_jax.world.table import History, by_latent_frame, with_history

OPENING = 6
RECENT = 12


@cases("scene_geometry")
def test_geometry(case):
    poses = case["in_source_poses"]
    depth = case["in_source_depth"]
    cameras = geometry.camera(poses[:, :3], poses[:, 3], poses[:, 4], GAME.eye_height)
    depth = bank.surface(GAME, depth)
    tan_half_fov = (case["in_source_tans"], case["in_target_tans"][:, None])
    points = z_buffers.back_project(cameras, depth, tan_half_fov[0])
    buffers = z_buffers.reproject(GAME, cameras, depth, case["in_target_c2w"], tan_half_fov)
    case.check("out_source_c2w", cameras)
    case.check("out_surface", bank.has_surface(GAME, depth))
    case.check("out_points", np.nan_to_num(points))
    case.check("out_reached", np.isfinite(buffers))
    case.check("out_zbuffer", np.nan_to_num(buffers, posinf=0))
    case.check("out_covered", bank.covered(GAME, case["in_target_depth"], buffers))


def by_block(blocks, values, count):
    """`values` [..., E] of the places that hold `blocks`, as [..., count]."""
    return ((np.asarray(blocks)[..., None] == np.arange(count)) * np.asarray(values)[..., None]).sum(-2)


@cases("scene_session")
def test_session(case):
    c = case.config
    cameras = case["in_c2w"]
    depth = case["in_depth"].astype(np.float32)
    alive = case["in_alive"]
    np.testing.assert_allclose(case["in_tans"], (GAME.tan_h, GAME.tan_v), rtol=1e-6)
    clients = len(cameras)
    count = cameras.shape[1] // 4
    grid = depth.shape[2:]
    cells = 4 * np.prod(grid)
    slots = np.array(c.slots)
    entries = Entry(
        np.tile(np.arange(count), (clients, 1)),
        *(x[:, 1:].reshape(clients, count, 4, *x.shape[2:]) for x in (cameras, depth)),
    )
    store, shares, admit, retrieve = (
        jax.jit(method, static_argnums=1)
        for method in (LocalBank.store, LocalBank.covered_fractions, MemoryBank.admit, MemoryBank.retrieve)
    )

    held = np.zeros((clients, count, c.bound + 1), int)  # After each block.
    for owner in range(clients):
        local = LocalBank.empty(c.bound, (4, *grid))
        before = np.zeros(count, bool)
        for block in range(count - 1):
            local = store(local, GAME, take(entries, (owner, block)))
            held[owner, block] = local.entries.block
            before[block] = bank.has_surface(GAME, entries.depth[owner, block]).any()
            if block + 1 >= OPENING:
                now = np.isin(np.arange(count), held[owner, block])
                row = (owner, block + 1 - OPENING)
                case.check("out_withdrawn", before & ~now, row)
                case.check("out_shares", by_block(local.entries.block, shares(local, GAME), count), row)
                before = now

    usable = alive[:, 1:].reshape(clients, count, 4).all(-1)
    for reader in range(clients):
        copy = MemoryBank.empty(clients, count, (4, *grid))
        own = np.arange(clients) == reader
        next_block = np.zeros(clients, int)
        lag = np.maximum(c.lag[reader], 0) * ~own
        for now in range(OPENING, count):
            row = (reader, now - OPENING)
            admitted = 0
            order = bank.arrival_order(now, slots, slots[reader])
            while (arrived := next_block < now - lag).any():
                wanted = arrived & (own | usable[np.arange(clients), next_block])
                new = take(entries, (np.arange(clients), next_block))
                copy = admit(copy, GAME, new.replace(block=np.where(wanted, new.block, NOTHING)), order)
                admitted = admitted + np.sum(wanted & ~own)
                next_block = next_block + arrived
            newest = now - 1 - np.maximum(lag, ~own & (not c.lockstep))
            # The release's lists can be older than its entries. Ours travel with them, and so name the newer ones too.
            unlisted = np.arange(count) > np.where(newest + 1 >= OPENING, newest, NOTHING)[:, None]
            copy = copy.keep_only(
                np.hstack([held[np.arange(clients), newest], np.where(unlisted, np.arange(count), NOTHING)])
            )
            recent = np.s_[reader, 1 + 4 * now - RECENT : 1 + 4 * now]
            found = retrieve(copy, GAME, cameras[recent], depth[recent], entries.cameras[reader, now])
            case.check("out_admitted", admitted, row)
            case.check("out_held", by_block(copy.entries.block, 1 + 0 * copy.order, count) > 0, row)
            case.check("out_candidates", np.sum(copy.entries.block != NOTHING), row)
            case.check("out_missing", found.missing / cells, row)
            case.check("out_scores", by_block(copy.entries.block, found.scores, count) / cells, row)
            case.check("out_retrieved", [found.owner, found.block], row)


def frames_of(case, prefix):
    """The arrays of a round or of a window, as `Frames`."""

    def get(name):
        return case[prefix + name]

    table = player_table(
        *(get(name).swapaxes(0, 1) for name in ("states", "substeps", "substep_valid", "player_weapons"))
    )
    columns = get("continuous")
    history = History(columns[..., 0], columns[..., 1], columns[..., 2], columns[..., 3], columns[..., 4:])
    controls = Controls(
        *(by_latent_frame(get(name), 4) for name in ("buttons", "view_deltas", "weapon")),
        get("signal"),
        get("tans"),
    )
    visible = by_latent_frame(get("visible").T > 0.5, 4).any(1)
    return jax.tree.map(
        jnp.asarray, Frames(get("latents"), controls, get("c2w"), table.replace(history=history), visible)
    )


def own_column(states, substeps, valid, weapons):
    """Of 16 video frames, which follow a frame 0 that is dropped."""
    table = player_table(*(np.concatenate([x[:1], x])[:, None] for x in (states, substeps, valid, weapons)))
    return take(table, np.s_[1:, 0])


@cases("window_gather")
def test_window(case):
    c = case.config
    whole = frames_of(case, "in_")
    want = frames_of(case, "out_")
    first = take(whole, slice(1))
    s = c.target_start
    block = window.memory_block(take(whole, slice(1, 5)), 0)  # A client always has some block at hand.
    if c.memory:
        get = functools.partial(lambda name: case[f"in_memory_{name}"])
        own = own_column(*map(get, ("states", "substeps", "substep_valid", "weapon")))
        rows = (get(name).reshape(4, 4, *get(name).shape[1:]) for name in ("buttons", "view_deltas", "weapon"))
        block = window.MemoryBlock(get("latents"), Controls(*rows, get("signal"), get("tans")), get("c2w"), own)
    memory_block = window.memory_frames(first, c.client_slot, block)
    recent = take(whole, slice(s - c.recent, s))
    target = take(whole, slice(s, s + 4))
    got, count = window.gather((first, True), (memory_block, c.memory), (recent, True), (target, True))
    position = count - 4
    jax.tree.map(np.testing.assert_array_equal, take(got, slice(position + 4)), want)
    case.check("out_anchor", got.cameras[position])


@cases("player_table")
def test_memory_columns(case):
    table = player_table(
        *(case[f"in_{name}"].swapaxes(0, 1) for name in ("states", "substeps", "substep_valid", "weapons"))
    )
    first = Frames(None, None, None, jax.tree.map(jnp.asarray, take(with_history(GAME, table), slice(1))), None)
    own = own_column(
        case["in_memory_states"], *(case[f"in_{n}"][0, :16] for n in ("substeps", "substep_valid", "weapons"))
    )
    h = window.memory_frames(first, case.config.client_slot, window.MemoryBlock(None, None, None, own)).players.history
    columns = np.concatenate([np.stack([h.yaw, h.pitch, h.corpse, h.frames_dead], -1), h.last_alive_at], -1)
    case.check("out_memory_columns", columns)


@cases("train_memory_coverage")
def test_memory_coverage(case):
    hits = memory_search.Hits(case["in_points"], case["in_normals"], case["in_target_frame"])
    columns = case.config.source_slot, case["in_source_c2w"], case["in_source_tans"]
    states = PlayerState.from_columns(case["in_players"][None])
    source = memory_search.LatentFrames(*(np.array(column)[None] for column in columns), states)
    targets = memory_search.LatentFrames(np.zeros(4), case["in_target_c2w"], case["in_target_tans"], np.zeros(4))
    case.check("out_blocked", behind_player(GAME, source.eyes, hits.points, states, source.slot))
    case.check(
        "out_covered",
        memory_search.shows(GAME, source, targets, hits)[0] & case["in_unseen"] & case["in_line_of_sight"],
    )


@cases("train_sampling")
def test_sampling(case):
    c = case.config
    sets = zip(case["in_bucket"], case["in_pair_count"], strict=True)
    case.check(
        "out_weight", [index.sampling_weights(np.array(c.bucket_weights)[bucket], pairs) for bucket, pairs in sets]
    )
    case.check(
        "out_memory_step", [sampling.is_memory_step(c.run_seed, step, c.memory_prob) for step in case["in_step"]]
    )
