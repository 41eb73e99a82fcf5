"""Extrapolation of a player's path from its controls and the game's movement rule, and the filter that corrects it."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from wc_jax.game import Game
from wc_jax.movement import Gaits, Thrust
from wc_jax.world.frames import take
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.walls import Walls, contact

_MAX_PUSH = 0.15  # The furthest that a collision moves a body in one step, in body widths.
_PERSONAL_SPACE = 1.25  # The distance between two players' centres at which they collide, in body widths.


class Kinematics(NamedTuple):
    """The state of one player's movement, which is integrated tick by tick."""

    position: jax.Array  # [3]
    velocity: jax.Array  # [3], u/s
    held: jax.Array  # Ticks for which movement keys have been down.
    flight: jax.Array  # Ticks left of a jump.


def _slide(game: Game, body: Kinematics, normal: jax.Array, overlap: jax.Array) -> Kinematics:
    """Eases a body out of what it touches, and removes the part of its velocity that leads into that."""
    normal = jnp.append(normal, 0) * (overlap > 0)
    velocity = body.velocity - jnp.minimum((body.velocity * normal).sum(), 0) * normal
    push = jnp.clip(overlap / 2, 0, _MAX_PUSH * game.body_width)
    return body._replace(position=body.position + push * normal, velocity=velocity)


def _collide(game: Game, body: Kinematics, walls: Walls | None, others: jax.Array | None) -> Kinematics:
    """Slides a body off the nearest of the players at `others` [P, 3], and then off the `walls`."""
    if others is not None:
        away = body.position - others
        distance = jnp.where(jnp.abs(away[:, 2]) < game.body_height, jnp.linalg.norm(away[:, :2], axis=-1), jnp.inf)
        normal = jnp.nan_to_num(away[distance.argmin(), :2] / distance.min())
        body = _slide(game, body, normal, _PERSONAL_SPACE * game.body_width - distance.min())
    return body if walls is None else _slide(game, body, *contact(game, walls, body.position[:2]))


def _relax(game: Game, rule: Gaits, body: Kinematics, down: dict[str | None, jax.Array], wish: jax.Array) -> Kinematics:
    """Applies one tick of the `Gaits` rule to the velocity. `wish` [2] is the direction that the keys ask for."""
    speeds = jnp.array(rule.speeds)
    moving = jnp.linalg.norm(wish) > 0.5
    held = jnp.where(moving, jnp.minimum(body.held + 1, speeds.shape[1] - 1), 0)
    flight = jnp.where((body.flight == 0) & (down[rule.jump_button] > 0), rule.jump_ticks, body.flight)
    gait = 2 * down[rule.walk_button] + down[game.crouch_button]
    goal = speeds[gait, held] * wish / jnp.maximum(jnp.linalg.norm(wish), 0.5)
    velocity = body.velocity[:2]
    rate = jnp.where(jnp.linalg.norm(goal) >= jnp.linalg.norm(velocity), rule.rate_up, rule.rate_down)
    airborne = jnp.append(velocity, rule.jump_speed - rule.gravity * (rule.jump_ticks - flight) / game.tick_rate)
    velocity = jnp.where(flight > 0, airborne, jnp.append(velocity + rate * (goal - velocity), 0))
    return Kinematics(body.position, velocity, held, jnp.maximum(flight - 1, 0))


def _tick(
    game: Game, walls: Walls | None, body: Kinematics, tick: TickInput, yaw: jax.Array, others: jax.Array | None
) -> Kinematics:
    """Advances a body by one tick of the game's movement rule."""
    down: dict[str | None, jax.Array] = {None: jnp.zeros((), int)}
    down |= {name: (tick.buttons[index] > 0.5).astype(int) for index, name in enumerate(game.buttons)}
    cos = jnp.cos(jnp.radians(yaw))
    sin = jnp.sin(jnp.radians(yaw))
    forward, back, left, right = (down[name] for name in game.walk_buttons)
    ahead = (forward - back) * jnp.stack([cos, sin])
    across = (right - left) * jnp.stack([sin, -cos])

    def move(body: Kinematics, seconds: float) -> Kinematics:
        body = _collide(game, body, walls, others)
        return body._replace(position=body.position + seconds * body.velocity)

    rule = game.movement
    assert rule is not None
    if isinstance(rule, Thrust):
        rate = game.tick_rate * rule.steps_per_tick
        push = rate * jnp.append(rule.forward * ahead + rule.sideways * across, 0)
        for _ in range(rule.steps_per_tick):
            body = move(body._replace(velocity=body.velocity + push), 1 / rate)
            body = body._replace(velocity=rule.friction * body.velocity)
        return body
    relaxed = _relax(game, rule, body, down, ahead + across)
    return move(jax.tree.map(lambda new, old: jnp.where(tick.valid, new, old), relaxed, body), 1 / game.tick_rate)


def extrapolate(
    game: Game,
    body: Kinematics,
    ticks: TickInput,
    yaw: jax.Array,
    *,
    walls: Walls | None = None,
    others: jax.Array | None = None,
) -> tuple[Kinematics, jax.Array]:
    """Moves `body` by `ticks` [T * Q], given the `yaw` [T] at each video frame's end. Returns it and its path [T, 3].

    The body slides along `walls`, and around the players at `others` [T, P, 3], of whom absent ones are at infinity.
    """
    chex.assert_shape(ticks.valid, (len(yaw) * game.substeps,))

    def advance(body: Kinematics, row: tuple) -> tuple[Kinematics, jax.Array]:
        body = _tick(game, walls, body, *row)
        return body, body.position

    by_tick = jax.tree.map(lambda x: jnp.repeat(x, game.substeps, 0), (yaw, others))
    body, path = jax.lax.scan(advance, body, (ticks, *by_tick))
    return body, path[game.substeps - 1 :: game.substeps]


def initial_kinematics(game: Game, state: PlayerState, ticks: TickInput) -> Kinematics:
    """Returns the kinematics of a player in frame 0's `state`.

    That frame's `ticks` came before the round, so they set the velocity and leave the position as it is.
    """
    rest = Kinematics(state.position, jnp.zeros(3), jnp.zeros((), int), jnp.zeros((), int))
    moving, _ = extrapolate(game, rest, take(ticks, slice(-game.substeps, None)), state.yaw[None])
    return moving._replace(position=state.position)


def complementary_filter(start: jax.Array, moves: jax.Array, places: jax.Array, weight: float) -> jax.Array:
    """Returns the positions [F, 3] that follow `start` [3], from estimated `moves` and `places`, both [F, 3].

    Each is a blend of the position before it plus the frame's move, and, with `weight`, the frame's place.
    """
    chex.assert_shape([start, moves, places], [(3,), (None, 3), moves.shape])

    def blend(position: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        move, place = row
        position = (1 - weight) * (position + move) + weight * place
        return position, position

    return jax.lax.scan(blend, start, (moves, places))[1]
