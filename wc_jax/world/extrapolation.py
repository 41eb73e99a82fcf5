"""Where a player goes next, from its controls and the game's movement rule; and the filter that corrects that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.game import Game
from wc_jax.movement import Gaits, Thrust

_MIN_CONTACTS = 2  # A lone point is more likely an error in the depth than a wall.


class Body(NamedTuple):
    """One player's integrator."""

    position: jax.Array  # [3]
    velocity: jax.Array  # [3], u/s
    held: jax.Array  # Ticks for which movement keys have been down.
    flight: jax.Array  # Ticks left of a jump.


def _slide(game: Game, body: Body, walls: jax.Array) -> Body:
    """Removes the part of the velocity that would take the body into the points `walls` [n, 2]."""
    away = body.position[:2] - walls
    distance = jnp.linalg.norm(away, axis=-1)
    touching = jnp.linalg.norm(away + body.velocity[:2] / game.tick_rate, axis=-1) < game.body_width / 2
    # The normal comes from a wider patch than the contact, or the body would catch between two points.
    weight = jnp.maximum(1 - distance / game.body_width, 0)

    def stop(velocity: jax.Array, chosen: jax.Array) -> jax.Array:
        normal = jnp.where(chosen[:, None], weight[:, None] * away, 0).sum(0)
        normal *= ((chosen & touching).sum() >= _MIN_CONTACTS) / (jnp.linalg.norm(normal) + 1e-6)
        return velocity - jnp.minimum((velocity * normal).sum(), 0) * normal

    velocity = stop(body.velocity[:2], weight > 0)
    # Near a corner, sliding along one wall leads straight into the other.
    ahead = (away * velocity).sum(-1) < -0.5 * distance * jnp.linalg.norm(velocity)
    return body._replace(velocity=body.velocity.at[:2].set(stop(velocity, touching & ahead)))


def _relax(game: Game, rule: Gaits, body: Body, down: dict[str | None, jax.Array], wish: jax.Array) -> Body:
    speeds, moving = jnp.array(rule.speeds), jnp.linalg.norm(wish) > 0.5
    held = jnp.where(moving, jnp.minimum(body.held + 1, speeds.shape[1] - 1), 0)
    flight = jnp.where((body.flight == 0) & (down[rule.jump_button] > 0), rule.jump_ticks, body.flight)
    gait = 2 * down[rule.walk_button] + down[game.crouch_button]
    goal, velocity = speeds[gait, held] * wish / jnp.maximum(jnp.linalg.norm(wish), 0.5), body.velocity[:2]
    rate = jnp.where(jnp.linalg.norm(goal) >= jnp.linalg.norm(velocity), rule.rate_up, rule.rate_down)
    airborne = jnp.append(velocity, rule.jump_speed - rule.gravity * (rule.jump_ticks - flight) / game.tick_rate)
    velocity = jnp.where(flight > 0, airborne, jnp.append(velocity + rate * (goal - velocity), 0))
    return Body(body.position, velocity, held, jnp.maximum(flight - 1, 0))


def _tick(game: Game, body: Body, substep: jax.Array, yaw: jax.Array, walls: jax.Array | None) -> Body:
    down: dict[str | None, jax.Array] = {None: jnp.zeros((), int)}
    down |= {name: (substep[index] > 0.5).astype(int) for index, name in enumerate(game.buttons)}
    cos, sin = jnp.cos(jnp.radians(yaw)), jnp.sin(jnp.radians(yaw))
    ahead = (down["forward"] - down["back"]) * jnp.stack([cos, sin])
    across = (down["move_right"] - down["move_left"]) * jnp.stack([sin, -cos])

    def move(body: Body, seconds: float) -> Body:
        body = body if walls is None else _slide(game, body, walls)
        return body._replace(position=body.position + seconds * body.velocity)

    rule = game.movement
    if isinstance(rule, Thrust):
        rate = game.tick_rate * rule.steps_per_tick
        push = rate * jnp.append(rule.forward * ahead + rule.sideways * across, 0)
        for _ in range(rule.steps_per_tick):
            body = move(body._replace(velocity=body.velocity + push), 1 / rate)
            body = body._replace(velocity=rule.friction * body.velocity)
        return body
    relaxed = _relax(game, rule, body, down, ahead + across)
    return move(
        jax.tree.map(lambda new, old: jnp.where(substep[-1] > 0.5, new, old), relaxed, body), 1 / game.tick_rate
    )


def extrapolate(
    game: Game, body: Body, substeps: jax.Array, yaw: jax.Array, walls: jax.Array | None = None
) -> tuple[Body, jax.Array]:
    """Runs a table's `substeps` [T * Q, ...], given the `yaw` [T] at each video frame's end. Returns the path [T, 3].

    The body slides along `walls` [n, 2], which are points; infinite ones are unused. Without them nothing stops it.
    """

    def advance(body: Body, row: tuple[jax.Array, jax.Array]) -> tuple[Body, jax.Array]:
        body = _tick(game, body, *row, walls)
        return body, body.position

    body, path = jax.lax.scan(advance, body, (substeps, jnp.repeat(yaw, game.substeps)))
    return body, path[game.substeps - 1 :: game.substeps]


def setting_off(game: Game, state: jax.Array, substeps: jax.Array) -> Body:
    """A body in frame 0's `state` [6]. That frame's keys came before the round, so they give only speed."""
    rest = Body(state[:3], jnp.zeros(3), jnp.zeros((), int), jnp.zeros((), int))
    return extrapolate(game, rest, substeps[-game.substeps :], state[3:4])[0]._replace(position=state[:3])


def complementary_filter(start: jax.Array, moves: jax.Array, places: jax.Array, weight: float) -> jax.Array:
    """Positions [F, 3] after `start` that blend each frame's estimated move with, at `weight`, its estimated place."""

    def blend(position: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        position = (1 - weight) * (position + row[0]) + weight * row[1]
        return position, position

    return jax.lax.scan(blend, start, (moves, places))[1]
