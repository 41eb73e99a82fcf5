"""The rules by which a game's players move, as data. `wc_jax.world.extrapolation` applies them."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Thrust:
    """Doom's rule. In each of the engine's steps the keys add to the velocity, the player moves, and friction acts.

    A player who meets a wall is also slowed along it, the more so the later in the step it meets it.
    """

    forward: float  # The velocity, in u per step, that the key adds in each step.
    sideways: float
    friction: float  # The share of the velocity that is kept.
    steps_per_tick: int

    def top_speed(self, tick_rate: float) -> float:
        """Returns the speed in u/s at which friction balances the forward and sideways thrust together."""
        return math.hypot(self.forward, self.sideways) / max(1 - self.friction, 1e-3) * self.steps_per_tick * tick_rate

    def scaled(self, factor: float) -> "Thrust":
        """Returns the same rule for lengths that are `factor` times as large."""
        return dataclasses.replace(self, forward=factor * self.forward, sideways=factor * self.sideways)


@dataclasses.dataclass(frozen=True)
class Gaits:
    """The paper's fit to Counter-Strike. The velocity relaxes towards a speed that depends on gait and time."""

    speeds: tuple[tuple[float, ...], ...]  # u/s, by gait (2 x walk + crouch) and by ticks since the keys went down
    rate_up: float  # The fraction of the gap to that speed that closes in a tick, when speeding up.
    rate_down: float  # The same when slowing down.
    walk_button: str
    jump_button: str
    jump_speed: float  # u/s
    jump_ticks: int  # How long a jump lasts.
    gravity: float  # u/s^2

    def top_speed(self, tick_rate: float) -> float:
        """Returns the highest speed of any gait, in u/s."""
        return max(map(max, self.speeds))

    def scaled(self, factor: float) -> "Gaits":
        """Returns the same rule for lengths that are `factor` times as large."""
        speeds = tuple(tuple(factor * speed for speed in gait) for gait in self.speeds)
        return dataclasses.replace(
            self, speeds=speeds, jump_speed=factor * self.jump_speed, gravity=factor * self.gravity
        )


DOOM = Thrust(forward=25 / 32, sideways=24 / 32, friction=0.90625, steps_per_tick=2)

_RUN = (
    102.82, 98.05235, 85.73, 94.62915, 89.71, 98.75, 100.701, 111.672, 155.9019, 149.70879, 176.72655, 187.11, 170.54,
    178.39, 215.061, 184.015, 178.776, 213.0555, 204.9696, 211.19, 214.99, 215.0, 218.19, 221.13, 245.0,
)  # fmt: skip
_CROUCH = (
    26.06, 23.52, 22.03, 21.52, 21.91, 23.68, 28.15, 33.32, 33.99, 34.0, 34.0, 34.0, 34.0,
    34.0, 34.0, 34.0, 34.01, 34.01, 34.82, 35.13, 34.83, 35.4, 34.2, 34.0, 39.42,
)  # fmt: skip
_WALK = (
    110.85, 110.98, 111.52, 111.77, 111.78, 111.79, 111.79, 111.8, 111.8, 111.8, 111.8, 111.81, 97.05105,
    97.812, 98.0001, 116.2, 116.52, 116.86, 128.689, 116.99, 116.99, 116.99, 116.99, 116.99, 117.01,
)  # fmt: skip
_WALK_CROUCHED = (
    79.68, 78.39, 76.86, 76.5, 76.5, 76.5, 76.49, 76.5, 77.16, 76.51, 76.73, 76.5, 76.22,
    76.38, 76.49, 76.34, 76.46, 76.47, 75.31, 76.47, 76.43, 76.49, 76.49, 76.5, 76.5,
)  # fmt: skip

COUNTER_STRIKE = Gaits(
    speeds=(_RUN, _CROUCH, _WALK, _WALK_CROUCHED),
    rate_up=0.1,
    rate_down=0.15,
    walk_button="speed",
    jump_button="jump",
    jump_speed=260.0,
    jump_ticks=40,
    gravity=800.0,
)
