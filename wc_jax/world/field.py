"""The player state field: the other players, splatted into a client's camera on the token grid."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax import geometry
from wc_jax.game import BLOCK, FIELD_BUTTONS, Game
from wc_jax.world.table import PlayerTable, summed_angles, with_history

_SIGMA = 0.5  # Of a splat, in tokens. Distance moves a splat and never widens it.
_MAX_HEADCOUNT = 4
_DYING_FRAMES = 5
_TEAMMATE, _ENEMY, _CORPSE = 0.2, 0.5, 0.8  # Where each band of identities starts.
_BAND, _BAND_SLOTS = 0.2, 10


@dataclasses.dataclass(frozen=True)
class FieldConfig:
    confidence_floor: float = 0.3
    visibility_gate: bool = True  # Without it, players show through walls.
    # Whether "enemy" means the game's second team, whoever looks. A Doom view does not show its own team, so from
    # "enemy" alone the generator could not tell which suit to draw.
    absolute_teams: bool = False


def enemies(game: Game, config: FieldConfig, teams: jax.Array, slot: jax.Array) -> jax.Array:
    return teams != (game.teams[0].id if config.absolute_teams else teams[slot])


def _confidence(visible: jax.Array, block_causal: bool) -> jax.Array:
    """The labels [F, P], smoothed by halves. It restarts with each block if blocks are generated one by one."""
    frames = len(visible)
    weights = np.eye(frames, dtype=np.float32)
    for f in range(1, frames):
        if not (block_causal and f % BLOCK == 1):
            weights[f] = (weights[f - 1] + weights[f]) / 2
    return jnp.matmul(weights, visible.astype(jnp.float32), precision="highest")


def _splat(body: geometry.Projection, lift: jax.Array, grid: tuple[int, int]) -> jax.Array:
    """A Gaussian [F, h, w, P] centred `lift` rows above each body's feet."""
    rows = jnp.arange(grid[0])[:, None, None] + 0.5 - (body.row - lift)[:, None, None]
    columns = jnp.arange(grid[1])[:, None] + 0.5 - body.column[:, None, None]
    return jnp.exp(-(jnp.square(rows) + jnp.square(columns)) / (2 * _SIGMA**2))


@functools.partial(jax.jit, static_argnames=("game", "config", "grid", "block_causal"))
def player_field(
    game: Game,
    config: FieldConfig,
    table: PlayerTable,
    visible: jax.Array,
    teams: jax.Array,
    slot: jax.Array,
    weapon_embedding: jax.Array,
    *,
    grid: tuple[int, int],
    block_causal: bool,
) -> jax.Array:
    """The field [F, h, w, 23] that the player in `slot` sees, given its labels `visible` [F, P] and `teams` [P].

    The channels are coverage, depth, facing (2), team, headcount, buttons (9), weapon (4), dying, corpse, and the
    identities of the living and the dead. A table without history must be consecutive frames.
    """
    frames, players = table.weapons.shape
    chex.assert_shape(visible, (frames, players))
    history = table.history or with_history(game, table).history
    yaw, pitch = (history.yaw, history.pitch) if table.history else summed_angles(table)
    others = jnp.arange(players) != slot
    enemy = enemies(game, config, teams, slot)

    def project(positions: jax.Array) -> geometry.Projection:
        camera = geometry.camera(positions[:, slot], yaw[:, slot], pitch[:, slot], game.eye_height)
        return geometry.project_bodies(camera, positions, table.heights(game), (game.tan_h, game.field_tan_v), grid)

    visible = visible | (not config.visibility_gate)
    confidence = config.confidence_floor + (1 - config.confidence_floor) * _confidence(visible, block_causal)
    live, dead = project(table.positions), project(history.last_alive_at)
    strength = confidence * (others & table.alive & live.in_front & visible)
    weight = _splat(live, live.radius, grid) * strength[:, None, None]
    corpse = _splat(dead, dead.radius / 2, grid) * (others & history.corpse & dead.in_front)[:, None, None]

    # Each token merges its two strongest players, with the nearer one favoured.
    depth = jnp.clip(jnp.log1p(jnp.maximum(live.depth, 0)) / np.log1p(game.far), 0, 1)
    rank = weight * jnp.exp(-depth)[:, None, None]
    best = jax.nn.one_hot(rank.argmax(-1), players)
    kept = weight * (best + jax.nn.one_hot((rank - 2 * best).argmax(-1), players))
    coverage = jnp.minimum(kept.sum(-1), 1)

    facing = jnp.radians(yaw - yaw[:, slot, None])
    buttons = [table.held(game, button) for button in game.field_buttons]
    buttons += [jnp.zeros_like(depth)] * (FIELD_BUTTONS - len(buttons))
    side = jnp.broadcast_to(jnp.where(enemy, 1.0, -1.0), depth.shape)
    values = jnp.stack([depth, jnp.sin(facing), jnp.cos(facing), side, *buttons], -1)
    values = jnp.concatenate([values, weapon_embedding[table.weapons]], -1)
    merged = jnp.einsum("fhwp,fpc->cfhw", kept, values, precision="highest")

    headcount = jnp.minimum(weight.max((1, 2)).sum(-1) / _MAX_HEADCOUNT, 1)
    identity = jnp.arange(players) * _BAND / max(players, _BAND_SLOTS)
    channels = [
        coverage,
        *merged[:4],
        jnp.broadcast_to(headcount[:, None, None], coverage.shape),
        *merged[4:],
        (corpse * jnp.exp(-history.frames_dead / _DYING_FRAMES)[:, None, None]).max(-1),
        corpse.max(-1),
        coverage * (best * (jnp.where(enemy, _ENEMY, _TEAMMATE) + identity)).sum(-1),
        corpse.max(-1) * (_CORPSE + identity[corpse.argmax(-1)]),
    ]
    return jnp.stack(channels, -1)
