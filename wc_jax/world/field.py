"""The player state field: the other players, splatted into a client's camera on the token grid."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from wc_jax.game import FIELD_BUTTONS, Game
from wc_jax.world import geometry
from wc_jax.world.frames import PlayerInfo
from wc_jax.world.table import PlayerTable, summed_angles, with_history

WEAPON_CHANNELS = 4

CHANNELS = (
    *("coverage", "depth", "facing_sin", "facing_cos", "team", "headcount"),
    *(f"button_{index}" for index in range(FIELD_BUTTONS)),
    *(f"weapon_{index}" for index in range(WEAPON_CHANNELS)),
    *("dying", "corpse", "identity", "corpse_identity"),
)
"""The paper's 23 channels, in order. `wc_jax.models.extensions.field_channels` is the place for further ones."""

_SIGMA = 0.5  # A splat's standard deviation, in tokens. It is the same at any distance.
_MAX_HEADCOUNT = 4
_DYING_FRAMES = 5

# The identity channels give teammates, enemies and corpses a band of values each, and each slot a value in its band.
_TEAMMATE_BAND = 0.2
_ENEMY_BAND = 0.5
_CORPSE_BAND = 0.8
_BAND_WIDTH = 0.2
_BAND_SLOTS = 10


@dataclasses.dataclass(frozen=True)
class FieldConfig:
    """How the field is drawn. The defaults are the paper's."""

    confidence_floor: float = 0.3
    visibility_gate: bool = True  # Without it, players show through walls.
    # Whether "enemy" means the game's second team, whoever looks. A Doom view does not show its own team, so from
    # "enemy" alone the generator could not tell which suit to draw.
    absolute_teams: bool = False


class Splats(NamedTuple):
    """How strongly each player shows in each token. The first four fields are [F, h, w, P]."""

    living: jax.Array
    merged: jax.Array  # `living`, with only each token's two strongest players.
    strongest: jax.Array  # Each token's strongest player, one-hot.
    corpses: jax.Array
    depth: Float[jax.Array, "F P"]  # Logarithmic, between 0 and 1.
    yaw: Float[jax.Array, "F P"]

    def paint(self, values: jax.Array) -> jax.Array:
        """Draws the players' `values` [F, P, n] where those players are, as channels [F, h, w, n]."""
        chex.assert_shape(values, (*self.depth.shape, None))
        return jnp.einsum("fhwp,fpc->fhwc", self.merged, values, precision="highest")


def enemies(game: Game, config: FieldConfig, info: PlayerInfo) -> jax.Array:
    """Returns which players [P] count as enemies of the one that `info` describes."""
    return info.teams != (game.teams[0].id if config.absolute_teams else info.teams[info.slot])


def _confidence(visible: jax.Array, causal_block: int | None) -> jax.Array:
    """Returns an EMA of `visible` [F, P] with decay 1/2. In a block-causal model it restarts with each block."""
    frames = len(visible)
    weights = np.eye(frames, dtype=np.float32)
    for f in range(1, frames):
        if causal_block is None or (f - 1) % causal_block:
            weights[f] = (weights[f - 1] + weights[f]) / 2
    return jnp.matmul(weights, visible.astype(jnp.float32), precision="highest")


def _gaussians(body: geometry.Projection, lift: jax.Array, grid: tuple[int, int]) -> jax.Array:
    """Returns a Gaussian [F, h, w, P] that is centred `lift` rows above each body's feet."""
    rows = jnp.arange(grid[0])[:, None, None] + 0.5 - (body.row - lift)[:, None, None]
    columns = jnp.arange(grid[1])[:, None] + 0.5 - body.column[:, None, None]
    return jnp.exp(-(jnp.square(rows) + jnp.square(columns)) / (2 * _SIGMA**2))


def splat_players(
    game: Game,
    config: FieldConfig,
    table: PlayerTable,
    visible: jax.Array,
    info: PlayerInfo,
    *,
    grid: tuple[int, int],
    causal_block: int | None,
) -> Splats:
    """Projects the other players into the view of the player in `info.slot`, who sees those in `visible` [F, P].

    `causal_block` is the number of frames in a block of a block-causal model, and None for a bidirectional one. A table
    without history must be of consecutive frames.
    """
    frames, players = table.weapons.shape
    chex.assert_shape([visible, info.teams], [(frames, players), (players,)])
    history = table.history or with_history(game, table).history
    yaw, pitch = (history.yaw, history.pitch) if table.history else summed_angles(game, table)
    others = jnp.arange(players) != info.slot

    def project(positions: jax.Array) -> geometry.Projection:
        camera = geometry.camera(positions[:, info.slot], yaw[:, info.slot], pitch[:, info.slot], game.eye_height)
        return geometry.project_bodies(camera, positions, table.heights(game), (game.tan_h, game.field_tan_v), grid)

    if not config.visibility_gate:
        visible = jnp.ones_like(visible)
    confidence = config.confidence_floor + (1 - config.confidence_floor) * _confidence(visible, causal_block)
    live = project(table.states.position)
    dead = project(history.last_alive_at)
    strength = confidence * (others & table.states.alive & live.in_front & visible)
    living = _gaussians(live, live.radius, grid) * strength[:, None, None]
    corpses = _gaussians(dead, dead.radius / 2, grid) * (others & history.corpse & dead.in_front)[:, None, None]

    # Each token merges its two strongest players, with the nearer one favoured.
    depth = jnp.clip(jnp.log1p(jnp.maximum(live.depth, 0)) / np.log1p(game.far), 0, 1)
    rank = living * jnp.exp(-depth)[:, None, None]
    strongest = jax.nn.one_hot(rank.argmax(-1), players)
    second = jax.nn.one_hot((rank - 2 * strongest).argmax(-1), players)
    return Splats(living, living * (strongest + second), strongest, corpses, depth, yaw)


@functools.partial(jax.jit, static_argnames=("game", "config", "grid", "causal_block"))
def player_field(
    game: Game,
    config: FieldConfig,
    table: PlayerTable,
    visible: jax.Array,
    info: PlayerInfo,
    *,
    weapon_embedding: jax.Array,
    grid: tuple[int, int],
    causal_block: int | None,
) -> jax.Array:
    """Returns the field [F, h, w, CHANNELS]. The arguments are those of `splat_players`, and a learnt embedding."""
    chex.assert_shape(weapon_embedding, (None, WEAPON_CHANNELS))
    splats = splat_players(game, config, table, visible, info, grid=grid, causal_block=causal_block)
    history = table.history or with_history(game, table).history
    enemy = enemies(game, config, info)

    facing = jnp.radians(splats.yaw - splats.yaw[:, info.slot, None])
    team = jnp.broadcast_to(jnp.where(enemy, 1.0, -1.0), facing.shape)
    buttons = [table.held(game, button) for button in game.field_buttons]
    buttons += [jnp.zeros_like(facing)] * (FIELD_BUTTONS - len(buttons))
    of_players = {
        "depth": splats.depth,
        "facing_sin": jnp.sin(facing),
        "facing_cos": jnp.cos(facing),
        "team": team,
        **{f"button_{index}": held for index, held in enumerate(buttons)},
        **{f"weapon_{index}": x for index, x in enumerate(jnp.unstack(weapon_embedding[table.weapons], axis=-1))},
    }
    painted = splats.paint(jnp.stack(list(of_players.values()), -1))
    channels = dict(zip(of_players, jnp.unstack(painted, axis=-1), strict=True))

    coverage = jnp.minimum(splats.merged.sum(-1), 1)
    headcount = jnp.minimum(splats.living.max((1, 2)).sum(-1) / _MAX_HEADCOUNT, 1)
    identity = jnp.arange(len(enemy)) * _BAND_WIDTH / max(len(enemy), _BAND_SLOTS)
    corpse = splats.corpses.max(-1)
    channels |= {
        "coverage": coverage,
        "headcount": jnp.broadcast_to(headcount[:, None, None], coverage.shape),
        "dying": (splats.corpses * jnp.exp(-history.frames_dead / _DYING_FRAMES)[:, None, None]).max(-1),
        "corpse": corpse,
        "identity": coverage * (splats.strongest * (jnp.where(enemy, _ENEMY_BAND, _TEAMMATE_BAND) + identity)).sum(-1),
        "corpse_identity": corpse * (_CORPSE_BAND + identity[splats.corpses.argmax(-1)]),
    }
    return jnp.stack([channels[name] for name in CHANNELS], -1)
