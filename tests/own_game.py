"""Doom recordings as another game's export: CSV tables, twice the frame rate, other buttons, no mesh and no labels.

`python -m tests.own_game RECORDINGS OUT` makes the example of docs/own-game.md.
"""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np

from wc_jax.data.recordings import Recordings
from wc_jax.system.video import video_writer
from wc_jax.weights.bundle import locate

PAGE = Path(__file__).parents[1] / "docs" / "own-game.md"
KEYS = {"forward": "W", "back": "S", "move_left": "A", "move_right": "D"}


def export(recordings, out, size=(96, 128)):
    out.mkdir(parents=True)
    game = json.loads(re.search(r"```json\n(.*?)```", PAGE.read_text(), re.S)[1])
    (out / "game.json").write_text(json.dumps(game, indent=2))
    for game_round in map(recordings.round, recordings.ids):
        for slot, ticks in game_round.ticks.items():
            (folder := game_round.id.player(out, slot)).mkdir(parents=True)
            times = np.arange(2 * len(ticks.offsets) - 1) / 2
            frames = np.arange(len(ticks.offsets))
            x, y, yaw = (
                np.interp(times, frames, v)
                for v in (*ticks.states.position.T[:2], np.unwrap(ticks.states.yaw, period=360))
            )
            with (folder / "ticks.csv").open("w", newline="") as file:
                rows = csv.writer(file)
                rows.writerow(["tick", "x", "y", "yaw", "team_num", "active"])
                for tick, frame in enumerate(np.ceil(times).astype(int)):
                    held = " ".join(KEYS[name] for name, down in ticks.held.items() if down[frame])
                    rows.writerow(
                        [tick, f"{x[tick]:.3f}", f"{y[tick]:.3f}", f"{yaw[tick] % 360:.4f}", ticks.team - 1, held]
                    )
            with video_writer(folder / "video.mp4", game["tick_rate"], size) as append:
                append(game_round.video(slot, size, len(frames))[times.astype(int)])


if __name__ == "__main__":
    export(Recordings.open(locate(sys.argv[1])), Path(sys.argv[2]))
