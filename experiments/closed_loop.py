"""What the shipped model's clients do under what people try first: random keys, pushing at walls, and nothing.

python experiments/closed_loop.py
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from tqdm import trange

import wc_jax
from data_pipeline.doom import arena
from wc_jax import Action
from wc_jax.cli import process
from wc_jax.cli.options import Index
from wc_jax.evaluation import pictures, positions

WALLS = np.array([(wall.start, wall.end) for wall in arena.WALLS], float)
HEADINGS = {"forward": 0, "back": 180, "move_left": 90, "move_right": -90}  # Relative to where the player looks.


def play(
    model: wc_jax.WorldModel, starts: Sequence[wc_jax.Start], act: Callable[[], list[Action]], seconds: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each player's path [players, T, 2] and the last frame of each of its blocks."""
    session = model.session(starts=starts, seed=seed)
    steps = [session.first, *(session.step(act()) for _ in trange(model.clock.blocks(seconds), leave=False))]
    return np.concatenate([x.poses[..., :2] for x in steps], 1), np.stack([x.frames[:, -1] for x in steps], 1)


def report(name: str, paths: np.ndarray) -> None:
    """Prints how many frames of `paths` are outside the arena or in a pillar, and the longest step."""
    outside = ~positions.on_floor(WALLS, paths)
    longest = np.linalg.norm(np.diff(paths, axis=1), axis=-1).max()
    print(f"{name}: {outside.sum()} of {outside.size} frames are off the floor; the longest step is {longest:.1f} u")


def main(*, seed: Index = 100) -> None:
    """Runs each trial with four players, and prints its result."""
    model = wc_jax.load("doom")
    starts = model.starts()
    rng = np.random.default_rng(seed)

    def at_random() -> list[Action]:
        return [Action([rng.choice(list(HEADINGS))], yaw=rng.uniform(-12, 12)) for _ in starts]

    def held_a_while() -> Callable[[], list[Action]]:
        actions = itertools.chain.from_iterable([at_random()] * rng.integers(1, 9) for _ in itertools.count())
        return lambda: next(actions)

    report("Random keys", np.concatenate([play(model, starts, held_a_while(), 30, seed + n)[0] for n in range(3)]))

    pushed = []
    for key, (first, reach) in itertools.product(HEADINGS, [(0, 100), (45, 70)]):  # At the walls, and at the pillars.
        angles = first + 90 * np.arange(4)
        places = reach * np.stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))], -1)
        poses = [
            (*place, 0, angle - HEADINGS[key] + rng.uniform(-8, 8), 0)
            for place, angle in zip(places, angles, strict=True)
        ]
        moved = [dataclasses.replace(start, pose=pose) for start, pose in zip(starts, poses, strict=True)]
        pushed.append(play(model, moved, lambda key=key: [Action([key])] * 4, 10, seed)[0])  # type: ignore[misc]
    report("Each key against each wall and pillar", np.concatenate(pushed))

    idle, frames = play(model, starts, lambda: [Action()] * 4, 60, seed)
    turning, _ = play(model, starts, lambda: [Action(yaw=20)] * 4, 15, seed)
    drift = max(np.linalg.norm(paths - paths[:, :1], axis=-1).max() for paths in (idle, turning))
    likeness = pictures.psnr(pictures.frame_error(frames[:, -1:], frames[:, None, model.clock.blocks(2)]))
    print(f"Idle, or turning on the spot: a player moves by at most {drift:.2f} u")
    print(f"Idle views at 60 s against those at 2 s: {likeness.astype(float).round(1).tolist()} dB")


if __name__ == "__main__":
    process.run_script(main, __doc__)
