"""The rule by which a game's players fight, as data. `wc_jax.world.shots` and `wc_jax.world.tally` apply it."""

import dataclasses

NOBODY = -1
"""The victim of a shot that hurts no one."""

CEASEFIRE_SECONDS = 5.0
"""The end of each round, in which no shot hurts. The last hits arrive in that time, so all agree on the result."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hitscan:
    """A player shoots straight ahead in every video frame in which it holds a button, and only enemies are hurt."""

    button: str
    health: int
    damage: int  # Of one shot.
    frames_dead: int  # The video frames from a death to the respawn.
    lag: float = 0.0  # How long before its frame's end a shot is fired, in video frames. Its aim is that at the end.
    round_seconds: float = 180.0  # Then all respawn, and the scores start again.

    def __post_init__(self) -> None:
        if min(self.health, self.damage, self.frames_dead) < 1:
            raise ValueError("health, damage and frames_dead must be positive")
        if not 0 <= self.lag <= 1:
            raise ValueError("lag must be between 0 and 1")
        if not 2 * CEASEFIRE_SECONDS <= self.round_seconds <= 86_400:
            raise ValueError(f"round_seconds must be between {2 * CEASEFIRE_SECONDS:g} and a day")


DOOM = Hitscan(button="attack", health=100, damage=5, frames_dead=40, lag=0.5)
"""The engine fires before the second of a frame's two steps. The dead fall for six frames, and lie for two seconds."""

COUNTER_STRIKE = Hitscan(button="attack", health=100, damage=20, frames_dead=48)
"""Roughly a rifle's hits to the body, whatever a player holds. It has not been run with the authors' weights."""
