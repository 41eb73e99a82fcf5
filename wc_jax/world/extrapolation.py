"""Extrapolation of a player's path from its controls and the game's movement rule, and the filter that corrects it."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.game import TURN_UNIT, Game
from wc_jax.game.movement import Gaits, Thrust
from wc_jax.world.floor import Floor
from wc_jax.world.frames import take
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.walls import Walls, contact

_MAX_PUSH = 0.15  # The furthest that a wall from depth moves a body in one step, in body widths.
_WALL_DRAG = 1 / 32  # Doom stops this share of a step short of a wall, so even sliding along one is slower.
_GRAZE = 0.03  # A wall that takes less than this from a step, in u, has not been hit.
MAX_HASTE = 0.25
"""The most that a correction adds to a step, as a fraction of its length."""


class Kinematics(NamedTuple):
    """The state of one player's movement, which is integrated tick by tick."""

    position: Float[jax.Array, "3"]
    velocity: Float[jax.Array, "3"]  # In u/s.
    held: jax.Array  # Ticks for which movement keys have been down.
    flight: jax.Array  # Ticks left of a jump.
    correction: Float[jax.Array, "3"] | None = None  # How far it is still to be moved, a little with each step.


def _part_of_correction(correction: jax.Array, step: jax.Array) -> jax.Array:
    """Returns the part of a `correction` that goes with one `step`. It can cancel the step, but hardly lengthen it."""
    length = jnp.linalg.norm(step[:2])
    size = jnp.linalg.norm(correction[:2]) + 1e-6
    against = jax.nn.relu(-(correction[:2] @ step[:2]) / (size * length + 1e-6))
    allowed = length * (MAX_HASTE + (1 - MAX_HASTE) * jnp.square(against))
    return jnp.append(correction[:2] * jnp.minimum(allowed / size, 1), correction[2].clip(-length, length))


def _blocked_axes(game: Game, position: jax.Array, step: jax.Array, others: jax.Array) -> jax.Array:
    """Returns along which axes [3] a `step` leads into the players at `others` [P, 3]. Bodies are upright boxes."""
    away = position - others
    touches = (jnp.abs(away + step) < jnp.array([game.body_width, game.body_width, game.body_height])).all(-1)
    facing = jnp.abs(away[:, :2]).argmax(-1)[:, None] == jnp.arange(3)
    return (touches[:, None] & facing & (away * step < 0)).any(0)


def _move(
    game: Game, walls: Walls | Floor | None, others: jax.Array | None, body: Kinematics, seconds: float
) -> Kinematics:
    """Moves a body for some `seconds`. It slides along what it meets, and loses the velocity that leads into that."""
    position, velocity, *_, correction = body
    if isinstance(walls, Walls):
        normal, overlap = contact(game, walls, position[:2])
        normal = jnp.append(normal, 0) * (overlap > 0)
        push = jnp.clip(overlap / 2, 0, _MAX_PUSH * game.body_width)
        position += normal * (push if correction is None else jnp.minimum(push, seconds * jnp.linalg.norm(velocity)))
        velocity -= jnp.minimum(velocity @ normal, 0) * normal
    step = seconds * velocity
    if correction is not None:
        part = _part_of_correction(correction, step)
        step += part
        correction -= part
    if others is not None:
        is_free = ~_blocked_axes(game, position, step, others)
        step *= is_free
        velocity *= is_free
    if isinstance(walls, Floor):
        allowed = walls.slide(position[:2], step[:2])
        stopped = jnp.append(allowed - step[:2], 0)
        velocity -= jnp.minimum(velocity @ stopped, 0) * stopped / (stopped @ stopped + 1e-4)
        if isinstance(game.movement, Thrust):  # It keeps only the share of its speed that was left of the step.
            left = stopped @ stopped / jnp.maximum(-step @ stopped, stopped @ stopped + 1e-9)
            has_hit = stopped @ stopped > _GRAZE**2
            velocity *= jnp.where(has_hit, jnp.minimum(left, 1 - _WALL_DRAG), 1)
            allowed *= 1 - _WALL_DRAG * has_hit
        step = step.at[:2].set(allowed)
    return body._replace(position=position + step, velocity=velocity, correction=correction)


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
    return body._replace(velocity=velocity, held=held, flight=jnp.maximum(flight - 1, 0))


def _tick(
    game: Game, walls: Walls | Floor | None, body: Kinematics, tick: TickInput, yaw: jax.Array, others: jax.Array | None
) -> Kinematics:
    """Advances a body by one tick of the game's movement rule."""
    down: dict[str | None, jax.Array] = {None: jnp.zeros((), int)}
    down |= {name: (tick.buttons[index] > 0.5).astype(int) for index, name in enumerate(game.buttons)}
    forward, back, left, right = (down[name] for name in game.walk_buttons)

    def pushed(yaw: jax.Array, ahead: float = 1.0, across: float = 1.0) -> jax.Array:
        """Returns the sum [2] of the keys' pushes, which have those strengths `ahead` and `across`."""
        cos = jnp.cos(jnp.radians(yaw))
        sin = jnp.sin(jnp.radians(yaw))
        return ahead * (forward - back) * jnp.stack([cos, sin]) + across * (right - left) * jnp.stack([sin, -cos])

    move = functools.partial(_move, game, walls, others)

    rule = game.movement
    assert rule is not None
    if isinstance(rule, Thrust):
        rate = game.tick_rate * rule.steps_per_tick
        for steps_left in reversed(range(rule.steps_per_tick)):
            facing = yaw - TURN_UNIT * tick.turn[1] * steps_left / rule.steps_per_tick
            push = rate * jnp.append(pushed(facing, rule.forward, rule.sideways), 0)
            body = move(body._replace(velocity=body.velocity + push), 1 / rate)
            body = body._replace(velocity=rule.friction * body.velocity)
        return body
    relaxed = _relax(game, rule, body, down, pushed(yaw))
    return move(jax.tree.map(lambda new, old: jnp.where(tick.valid, new, old), relaxed, body), 1 / game.tick_rate)


def extrapolate(
    game: Game,
    body: Kinematics,
    ticks: TickInput,
    yaw: jax.Array,
    *,
    walls: Walls | Floor | None = None,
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
