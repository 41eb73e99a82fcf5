"""The bots of recorded matches. They mostly keep each other in sight, but also roam, idle and bump into walls."""

import numpy as np

from data_pipeline.doom import arena
from wc_jax.geometry import wrap_degrees

# The probability of each behaviour. A bot that blunders walks straight ahead, whatever is in the way.
_MOODS = {"face": 0.5, "circle": 0.17, "roam": 0.18, "idle": 0.09, "blunder": 0.06}


class Bot:
    """A bot that chooses one player's keys and turn for each frame. It changes its behaviour every few seconds."""

    def __init__(self, slot: int, players: int, rng: np.random.Generator) -> None:
        self.slot = slot
        self.rng = rng
        self.others = [other for other in range(players) if other != slot]
        self.turn = 0.0
        self._change_mood()

    def _change_mood(self) -> None:
        """Draws the next behaviour, its duration and its settings."""
        rng = self.rng
        self.mood = rng.choice(list(_MOODS), p=list(_MOODS.values()))
        self.frames_left = rng.integers(30, 90) if self.mood in ("face", "circle") else rng.integers(15, 45)
        self.rival = rng.choice(self.others)
        self.goal = arena.free_point(rng)
        self.range = rng.uniform(70, 150)
        self.aim = rng.normal(0, 12)
        self.side = rng.choice(["move_left", "move_right"])
        self.top_turn = rng.choice([2.5, 4.0, 9.0], p=[0.45, 0.45, 0.1])  # In degrees per frame.
        # In u per frame. The bot releases its keys whenever it is this fast.
        self.top_speed = rng.choice([5.0, 9.0, 20.0], p=[0.4, 0.4, 0.2])
        self.drift = rng.choice([0.0, -2.0, 2.0])

    def act(self, poses: np.ndarray, speed: float) -> tuple[set[str], float]:
        """Returns the keys to hold and the degrees to turn left in the next frame.

        `poses` [P, 4] holds every player's x, y, z and yaw, and `speed` is this player's, in u per frame.
        """
        self.frames_left -= 1
        if self.frames_left < 0:
            self._change_mood()
        target = self.goal if self.mood == "roam" else poses[self.rival, :2]
        offset = target - poses[self.slot, :2]
        distance = np.hypot(*offset)
        bearing = wrap_degrees(np.degrees(np.arctan2(offset[1], offset[0])) + self.aim - poses[self.slot, 3])
        wanted = np.clip(0.25 * bearing, -self.top_turn, self.top_turn)

        keys = set()
        if self.mood == "idle":
            wanted = self.drift
        elif self.mood == "blunder":
            wanted = 0.0
            keys = {"forward"}
        elif self.mood == "roam":
            keys = {"forward"} if distance > 40 and abs(bearing) < 70 else set()
        else:
            if abs(bearing) < 60 and abs(distance - self.range) > 25:
                keys.add("forward" if distance > self.range else "back")
            if self.mood == "circle" or (keys and speed < 1):  # A sidestep gets round a pillar.
                keys.add(self.side)
        self.turn += 0.5 * (wanted - self.turn)
        return keys if speed < self.top_speed else set(), self.turn
