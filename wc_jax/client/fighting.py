"""A client's part in a fight: it judges its own shots, takes the hits of others, dies and respawns.

It respawns as it began, from frame 0, because that is a picture that it has. It keeps its scene state and its walls.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int

from wc_jax.arrays import Array
from wc_jax.client.block import Context
from wc_jax.client.closed_loop import ClosedLoopState
from wc_jax.client.depths import DepthCache
from wc_jax.client.view_geometry import ViewGeometry
from wc_jax.game import TURN_UNIT
from wc_jax.game.combat import Hitscan
from wc_jax.models.spec import ModelSpec
from wc_jax.world import shots, tally
from wc_jax.world.controls import Controls
from wc_jax.world.frames import PlayerInfo, take
from wc_jax.world.geometry import wrap_degrees
from wc_jax.world.table import PlayerTable
from wc_jax.world.tally import Tally


class Heard(NamedTuple):
    """The newest tallies [P] that a client has, and which of them are those of players who are present."""

    tallies: Tally
    present: Bool[Array, " P"]


class Fight(NamedTuple):
    """What a client that fights carries besides its closed loop."""

    own: Tally
    heard: Heard  # Before its latest block. Its own tally is among them.
    met: Bool[Array, " P"]  # Whom it has ever heard.
    respawned: Array  # Whether its life began with that block.
    victims: Int[Array, " KV"]  # Whom it hit in each video frame of that block.
    spawn: tuple[DepthCache, ClosedLoopState]  # As they were at frame 0.


class Outcome(NamedTuple):
    """How a block went for a player. `Step` describes the fields."""

    health: Array
    hits: Int[Array, " KV"]
    deaths: Int[Array, " P"]


def _rule(spec: ModelSpec) -> Hitscan:
    assert spec.game.combat is not None
    return spec.game.combat


def start(spec: ModelSpec, depths: DepthCache, loop: ClosedLoopState) -> Fight:
    """Returns the fight of a client that has those `depths` and that `loop` at frame 0."""
    players = spec.game.players
    own = jax.tree.map(jnp.asarray, Tally.blank(players))
    nobody = jnp.zeros(players, bool)
    heard = Heard(jax.tree.map(lambda x: jnp.stack([x] * players), own), nobody)
    return Fight(own, heard, nobody, jnp.array(False), jnp.zeros(spec.clock.block_frames, int), (depths, loop))


def _enemies(info: PlayerInfo) -> jax.Array:
    return info.teams != info.teams[info.slot]


def hear(spec: ModelSpec, context: Context, fight: Fight, heard: Heard) -> Fight:
    """Returns the fight as the next block begins, given what the client has `heard` of the others."""
    rule = _rule(spec)
    slot = context.info.slot
    own = tally.at_block(rule, spec.clock, fight.own, context.blocks)
    others = jax.vmap(lambda theirs: tally.at_block(rule, spec.clock, theirs, context.blocks))(heard.tallies)
    present = heard.present & (jnp.arange(spec.game.players) != slot)
    # Only a peer that has just joined believes others about its deaths, or anyone could raise its own score.
    own = own.replace(deaths=jnp.maximum(own.deaths, others.kills[:, slot] * (present & ~fight.met)))
    own = tally.as_shooter(own, slot, others, present)
    own = tally.as_victim(rule, spec.clock, own, slot, others, present & _enemies(context.info))
    everyone = Heard(jax.tree.map(lambda rows, row: rows.at[slot].set(row), others, own), present.at[slot].set(True))
    respawned = own.alive & (fight.own.block < own.born)
    return fight._replace(own=own, heard=everyone, met=fight.met | present, respawned=respawned)


def after_hearing(
    fight: Fight, context: Context, depths: DepthCache, loop: ClosedLoopState
) -> tuple[Context, DepthCache, ClosedLoopState]:
    """Returns a client's state as the fight leaves it. The dead lie still, and a new life has no recent frames."""
    first_depths, first_loop = fight.spawn
    new = take(context.first, jnp.zeros(len(context.recent.latents), int)), 0, first_depths, first_loop
    recent, kept, depths, moved = jax.tree.map(
        lambda a, b: jnp.where(fight.respawned, a, b), new, (context.recent, context.kept, depths, loop)
    )
    body = moved.body._replace(velocity=moved.body.velocity * fight.own.alive)
    return context.replace(recent=recent, kept=kept), depths, moved.replace(body=body, walls=loop.walls)


def as_played(fight: Fight, context: Context, own: PlayerTable) -> PlayerTable:
    """Returns a player's rows of the table without any input while it is dead, and with the turn of a respawn.

    All clients sum a player's turns to get its angles, so that turn is part of the first tick.
    """
    alive = fight.own.alive
    slot = context.info.slot
    first = context.first.players.states[0, slot]
    last = take(context.latest.players.history, (-1, slot))
    assert last is not None
    to_first = wrap_degrees(jnp.stack([first.pitch - last.pitch, first.yaw - last.yaw])) / TURN_UNIT
    turn = (own.ticks.turn * alive).at[0, 0].add(to_first * fight.respawned)
    return own.replace(
        states=own.states.replace(alive=jnp.full(own.states.shape, alive)),
        ticks=own.ticks.replace(buttons=own.ticks.buttons * alive, turn=turn),
        path_alive=jnp.full(own.path_alive.shape, alive),
    )


def as_controlled(fight: Fight, controls: Controls) -> Controls:
    """Returns the generator's `controls`, which are at rest while the player is dead."""
    return controls.replace(buttons=controls.buttons * fight.own.alive, turns=controls.turns * fight.own.alive)


def victims(spec: ModelSpec, fight: Fight, context: Context, loop: ClosedLoopState, view: ViewGeometry) -> jax.Array:
    """Returns whom the client hits in each video frame [KV] of its latest block, whose geometry is `view`."""
    rule = _rule(spec)
    fires = context.latest.controls.buttons[..., spec.game.buttons.index(rule.button)].ravel() > 0.5
    fires &= tally.fighting_blocks(rule, spec.clock, fight.own.block) > 0
    can_be_hurt = _enemies(context.info) & fight.heard.present & fight.heard.tallies.alive
    cameras, feet, others = (jax.lax.collapse(x, 0, 2) for x in view)
    feet = jnp.concatenate([loop.recent.feet[-1, -1:], feet])
    targets = fires[:, None] & can_be_hurt
    assert loop.walls is not None
    return shots.victims(spec.game, loop.walls, context.info.slot, cameras, feet, others=others, targets=targets)


def with_hits(fight: Fight, victims: jax.Array) -> Fight:
    """Returns the fight after a block in which the client has hit those `victims`."""
    hits = (victims[:, None] == jnp.arange(len(fight.met))).sum(0)
    return fight._replace(own=fight.own.replace(hits=fight.own.hits + hits), victims=victims)


def outcome(spec: ModelSpec, fight: Fight) -> Outcome:
    """Returns how the latest block went."""
    return Outcome(fight.own.health(_rule(spec)), fight.victims, fight.own.deaths)
