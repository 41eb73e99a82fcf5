"""The bots of recorded matches. They mostly keep each other in sight, and also do what people try first."""

import numpy as np

from data_pipeline.doom import arena
from wc_jax.game import DOOM
from wc_jax.world.geometry import wrap_degrees

_MOODS = {
    "face": 0.4,  # Keeps its distance from a rival, and looks at it.
    "circle": 0.14,  # The same, while it sidesteps.
    "roam": 0.14,  # Walks to some point.
    "idle": 0.08,  # Stands, and in half of the cases does not even turn.
    "push": 0.08,  # Holds its keys whatever is in the way, and so ends against a wall.
    "retreat": 0.04,  # Walks backwards, and looks at a rival.
    "spin": 0.05,  # Turns on the spot, up to the game's limit.
    "mash": 0.07,  # Changes its keys and its turn at random, twice a second.
}
"""The probability of each behaviour."""

_LONG_MOODS = ("face", "circle", "push")
_MASH_FRAMES = 8


class Bot:
    """A bot that chooses one player's keys and turn for each frame. It changes its behaviour every few seconds."""

    def __init__(self, slot: int, players: int, layout: arena.Layout, rng: np.random.Generator) -> None:
        self.slot = slot
        self.layout = layout
        self.rng = rng
        self.others = [other for other in range(players) if other != slot]
        self.turn = 0.0
        self._change_mood()

    def _change_mood(self) -> None:
        """Draws the next behaviour, its duration and its settings."""
        rng = self.rng
        self.mood = rng.choice(list(_MOODS), p=list(_MOODS.values()))
        self.frames_left = int(rng.integers(30, 90) if self.mood in _LONG_MOODS else rng.integers(15, 45))
        self.rival = rng.choice(self.others)
        self.goal = arena.free_point(rng, self.layout)
        self.range = rng.uniform(70, 150)
        self.aim = rng.normal(0, 12)
        self.side = rng.choice(["move_left", "move_right"])
        self.top_turn = rng.choice([2.5, 4.0, 9.0], p=[0.45, 0.45, 0.1])  # In degrees per frame.
        # In u per frame. The bot releases its keys whenever it is this fast.
        self.top_speed = rng.choice([5.0, 9.0, 20.0], p=[0.4, 0.4, 0.2])
        self.drift = rng.choice([0.0, 0.0, -2.0, 2.0])
        self._change_whim()

    def chase(self, rival: int, frames: int) -> None:
        """Closes in on `rival` for some frames, and aims straight at it."""
        self._change_mood()
        self.mood = self.rng.choice(["face", "circle"], p=[0.75, 0.25])
        self.frames_left = frames
        self.rival = rival
        self.range = self.rng.uniform(70, 220)
        self.aim = 0.0
        self.top_turn = 9.0

    def run_to(self, goal: np.ndarray, frames: int) -> None:
        """Runs to `goal`, and waits there for the rest of some frames."""
        self._change_mood()
        self.mood = "roam"
        self.frames_left = frames
        self.goal = goal
        self.top_turn = 9.0

    def _change_whim(self) -> None:
        """Draws the keys and the fast turn of the behaviours that ignore their surroundings."""
        along = self.rng.choice(["forward", "back", ""], p=[0.5, 0.2, 0.3])
        across = self.rng.choice(["move_left", "move_right", ""], p=[0.25, 0.25, 0.5])
        self.whim_keys = {along, across} - {""}
        self.whim_turn = self.rng.uniform(-1, 1) * DOOM.max_yaw_per_frame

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
        elif self.mood == "push":
            wanted = self.drift / 2
            keys = self.whim_keys or {"forward"}
        elif self.mood == "retreat":
            keys = {"back"}
        elif self.mood == "spin":
            wanted = self.whim_turn
        elif self.mood == "mash":
            if self.frames_left % _MASH_FRAMES == 0:
                self._change_whim()
            wanted = self.whim_turn
            keys = self.whim_keys
        elif self.mood == "roam":
            keys = {"forward"} if distance > 40 and abs(bearing) < 70 else set()
        else:
            if abs(bearing) < 60 and abs(distance - self.range) > 25:
                keys.add("forward" if distance > self.range else "back")
            if self.mood == "circle" or (keys and speed < 1):  # A sidestep gets round a pillar.
                keys.add(self.side)
        self.turn += 0.5 * (wanted - self.turn)
        return keys if speed < self.top_speed else set(), self.turn
