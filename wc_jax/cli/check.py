"""`wc-jax check`."""

import contextlib
from pathlib import Path

from tqdm import tqdm

from data_pipeline import layout
from data_pipeline.check import draw_round, game_problems, round_problems
from data_pipeline.prepare import Sources
from data_pipeline.recordings import Recordings
from wc_jax.cli import sources
from wc_jax.errors import InputError
from wc_jax.files import numbered_folder, require_new, staged

_PICTURES = 3


def check(data: str, out: Path | None) -> None:
    require_new(out := out or numbered_folder("check"))
    recordings = Recordings.open(sources.recordings(data))
    problems = [f"{recordings.root / layout.GAME}: {problem}" for problem in game_problems(recordings.game)]
    for problem in problems:
        print(problem)
    count = len(problems)
    drawn: list[Path] = []
    for round_id in tqdm(recordings.ids, "Checking", unit="round", delay=2):
        played = recordings.round(round_id, on_bad_table=lambda _: None)
        for problem in round_problems(played):
            tqdm.write(problem)
            count += 1
        with contextlib.suppress(InputError):  # It has just been reported.
            if len(drawn) < _PICTURES and (picture := draw_round(played)):
                drawn.append(out / f"{round_id}.png")
                with staged(drawn[-1]) as draft:
                    picture.save(draft)
    for line in Sources.of(recordings).left_out():
        print(line)
    if drawn:
        print(f"Look at {', '.join(map(str, drawn))}: each box should hold a player, unless a wall hides it.")
    if count:
        raise InputError(f"{data}: has {count} problem(s), listed above; correct them")
    print(f"{len(recordings.ids)} round(s), of which {len(recordings.split(held_out=True))} held out, have no problem.")
