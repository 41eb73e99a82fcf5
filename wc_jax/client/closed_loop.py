"""The closed loop, in which a client is given only its controls, and estimates its position and which players it sees.

Before a block it extrapolates its own path and publishes that. It judges visibility against the depth of its recent
frames, and again against the depth of the first denoising step's prediction. Afterwards the state model corrects its
position from the frames that it generated.

The paper's filter moves the position at once. A steady client instead spreads the correction over its next steps, so
that it never jumps, never passes a wall, and stays where it is while it stands.
"""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.arrays import Params
from wc_jax.client import tracker, view_geometry
from wc_jax.client.block import Context
from wc_jax.client.view_geometry import ViewGeometry
from wc_jax.game import Game
from wc_jax.models.state.spec import StateSpec
from wc_jax.world import extrapolation
from wc_jax.world.extrapolation import Kinematics
from wc_jax.world.floor import Floor
from wc_jax.world.frames import Frames, concatenate, take
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import PlayerTable, video_angles
from wc_jax.world.walls import Walls, observe

_COASTING = 0.9  # The fraction of its speed that another player is taken to keep in each video frame.
_SPURT = 0.75  # How much farther than at its last speed it may get in a block, in body widths.
_GATE = 12.0  # In body widths. A larger disagreement with the state model counts only if it comes twice in a row.


class ClosedLoopState(flax.struct.PyTreeNode):
    """What a client in the closed loop carries besides its `Context`."""

    tracker: tracker.Tracker
    body: Kinematics
    origin: Float[jax.Array, "3"]  # The position at which the current block began.
    first: ViewGeometry  # The geometry of frame 0.
    recent: ViewGeometry
    corrected: Float[jax.Array, "F 3"]  # The recent frames' positions, after the filter.
    walls: Walls | Floor | None
    doubts: jax.Array  # Whether the last estimate was beyond the gate.


def _own_angles(context: Context) -> tuple[jax.Array, jax.Array]:
    """Returns the yaw and pitch with which the client's last block ended."""
    last = take(context.latest.players.history, (-1, context.info.slot))
    assert last is not None
    return last.yaw, last.pitch


def _block_angles(game: Game, angles: tuple[jax.Array, jax.Array], turns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns yaw and pitch [K, V] through a block of `turns` that starts at `angles`."""
    yaw, pitch = video_angles(game, *angles, jax.lax.collapse(turns, 0, 2))
    return yaw.reshape(len(turns), -1), pitch.reshape(len(turns), -1)


def _as_pushed(ticks: TickInput, turns_at_once: bool) -> TickInput:
    """Returns `ticks` for the movement rule, which spreads their turns over its steps unless they come at once."""
    return ticks.replace(turn=jnp.zeros_like(ticks.turn)) if turns_at_once else ticks


def start(spec: StateSpec, params: Params, context: Context, *, recent: int, floors: Floor | None) -> ClosedLoopState:
    """Returns the state of a client at frame 0, whose pose is known. It has room for `recent` latent frames.

    Its map's floor, if there are `floors`, stands in for the walls that it would otherwise take from predicted depth.
    """
    first = context.first
    own = take(first.players, (0, context.info.slot))
    position = own.states.position
    yaw = jnp.full((1, spec.video_per_latent), own.states.yaw)
    pitch = jnp.full((1, spec.video_per_latent), own.states.pitch)
    view = view_geometry.from_table(spec.game, context.info.slot, first.players, yaw, pitch)
    body = extrapolation.initial_kinematics(spec.game, own.states, _as_pushed(own.ticks, spec.tracking.turns_at_once))
    unseen = Walls.unseen(spec.tracking.wall_cells) if spec.tracking.wall_cells else None
    return ClosedLoopState(
        tracker=tracker.start(spec, params, first.latents, first.controls.state_input, context.info.map_id, position),
        body=body._replace(correction=jnp.zeros(3)) if spec.tracking.steady else body,
        origin=position,
        first=view,
        recent=take(view, jnp.zeros(recent, int)),
        corrected=jnp.tile(position, (recent, 1)),
        walls=take(floors, context.info.map_id) if floors else unseen,
        doubts=jnp.array(False),
    )


def move_cameras(game: Game, cameras: jax.Array, corrected: jax.Array) -> jax.Array:
    """Returns `cameras` with the last ones moved to the `corrected` positions [F, 3].

    Rays use the corrected positions, while the field keeps the published ones.
    """
    return cameras.at[-len(corrected) :, :3, 3].set(corrected + jnp.array([0, 0, game.eye_height]))


def reviewed(game: Game, recent: Frames, loop: ClosedLoopState, depth: jax.Array) -> Frames:
    """Returns the `recent` frames with their corrected cameras, and with the players that their `depth` shows."""
    visible = view_geometry.visible(game, loop.recent, depth)
    cameras = move_cameras(game, recent.cameras, loop.corrected)
    return recent.replace(cameras=cameras, visible=recent.visible.at[-len(visible) :].set(visible))


def with_walls(game: Game, loop: ClosedLoopState, depth: jax.Array) -> ClosedLoopState:
    """Adds the walls that the last block's `depth` shows, unless the client has its map's floor."""
    if not isinstance(loop.walls, Walls):
        return loop
    return loop.replace(walls=observe(game, loop.walls, loop.recent.cameras[-len(depth) :, -1], depth[:, -1]))


def extrapolate_block(
    game: Game,
    body: Kinematics,
    angles: tuple[jax.Array, jax.Array],
    own: PlayerTable,
    *,
    walls: Walls | Floor | None = None,
    others: jax.Array | None = None,
    turns_at_once: bool = False,
) -> tuple[Kinematics, PlayerTable]:
    """Fills in a player's states and path for a block that starts at the yaw and pitch `angles`.

    Of `own`, only the ticks and whether the player is alive are read.
    """
    yaw, pitch = _block_angles(game, angles, own.turns(game))
    ticks = _as_pushed(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), own.ticks), turns_at_once)
    body, path = extrapolation.extrapolate(game, body, ticks, yaw.ravel(), walls=walls, others=others)
    path = path.reshape(*yaw.shape, 3)
    return body, own.replace(states=PlayerState(path[:, -1], yaw[:, -1], pitch[:, -1], own.states.alive), path=path)


def _expected_paths(spec: StateSpec, recent: ViewGeometry, slot: jax.Array, frames: int) -> jax.Array:
    """Returns where a client takes the others to be [frames, P, 3] in the next block, whose plans it does not know.

    They slow down. But two players who may meet share the gap between them by their speeds, and each takes the other
    to be at the end of its share already. Both reckon alike, so they do not overlap. Only steady tracking leaves room
    for a player who speeds up.
    """
    game = spec.game
    before, feet = jax.lax.collapse(recent.feet, 0, 2)[jnp.array([-2, -1])]
    velocity = feet - before
    away = feet - feet[slot]
    normal = jnp.sign(away) * (jnp.abs(away[:, :2]).argmax(-1)[:, None] == jnp.arange(3))  # Bodies are boxes.
    gap = jax.nn.relu((away * normal).sum(-1) - game.body_width)
    spurt = _SPURT * game.body_width * spec.tracking.steady
    theirs, ours = (frames * jax.nn.relu((v * normal).sum(-1)) + spurt for v in (-velocity, velocity[slot]))
    share = theirs * jnp.minimum(gap / (theirs + ours + 1e-6), 1)
    coasted = jnp.cumsum(_COASTING ** jnp.arange(frames))[:, None, None] * velocity
    approach = jax.nn.relu(-(coasted * normal).sum(-1))
    return jnp.where(recent.others[-1, -1, :, None], feet + coasted + (approach - share)[..., None] * normal, jnp.inf)


def publish(
    spec: StateSpec, context: Context, loop: ClosedLoopState, own: PlayerTable
) -> tuple[ClosedLoopState, PlayerTable]:
    """Returns the new state, and the client's rows of the player table with the path that it expects to take next."""
    frames = len(own.weapons) * spec.video_per_latent
    others = _expected_paths(spec, loop.recent, context.info.slot, frames) if spec.tracking.solid_players else None
    body, own = extrapolate_block(
        spec.game,
        loop.body,
        _own_angles(context),
        own,
        walls=loop.walls,
        others=others,
        turns_at_once=spec.tracking.turns_at_once,
    )
    return loop.replace(body=body, origin=loop.body.position), own


def look_ahead(
    game: Game, context: Context, loop: ClosedLoopState, depth: jax.Array, table: PlayerTable
) -> tuple[ViewGeometry, jax.Array]:
    """Returns the next block's geometry, and who will be visible in it [K, P], given the recent frames' `depth`."""
    slot = context.info.slot
    angles = _block_angles(game, _own_angles(context), table.turns(game)[:, slot])
    ahead = view_geometry.from_table(game, slot, table, *angles)
    expected_depth = view_geometry.reproject_depth(game, loop.recent, depth, ahead)
    return ahead, view_geometry.visible(game, ahead, expected_depth)


def _gated(spec: StateSpec, error: jax.Array, doubts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the part of an `error` [3] that is to be believed, and whether it is beyond the gate."""
    size = jnp.linalg.norm(error) / spec.game.body_width
    is_far = size > _GATE
    return error * jax.nn.relu(1 - spec.tracking.dead_zone / (size + 1e-6)) * (doubts | ~is_far), is_far


def correct(
    spec: StateSpec, params: Params, context: Context, loop: ClosedLoopState, ahead: ViewGeometry
) -> ClosedLoopState:
    """Corrects a client's position from its latest block, whose geometry is `ahead`."""
    latest = context.latest
    block = len(latest.cameras)
    tracked, estimate = tracker.read(spec, params, loop.tracker, latest.latents, latest.controls.state_input)
    positions = latest.players.states.position[:, context.info.slot]
    error = tracker.locate(spec, tracked, estimate, loop.origin) - positions
    if spec.tracking.steady:
        believed, doubts = _gated(spec, error[-1], loop.doubts)
        loop = loop.replace(body=loop.body._replace(correction=spec.tracking.gain * believed), doubts=doubts)
    else:
        positions += spec.tracking.gain * error
        loop = loop.replace(body=loop.body._replace(position=positions[-1]))
    return loop.replace(
        tracker=tracked,
        recent=take(concatenate(loop.recent, ahead), slice(block, None)),
        corrected=jnp.concatenate([loop.corrected[block:], positions]),
    )
