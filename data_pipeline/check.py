"""Checking recordings: it lists their problems, and draws where their tick tables put the players in the video."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from data_pipeline.prepare import Sources
from wc_jax import video
from wc_jax.clock import Clock
from wc_jax.data import layout, published, tables
from wc_jax.data.rounds import Round
from wc_jax.data.ticks import MAX_GAP_LOOSE, Ticks
from wc_jax.errors import InputError
from wc_jax.evaluation.detector import body_boxes
from wc_jax.files import atomic_write, require_new
from wc_jax.game import Game

_VIEW_HEIGHT = 240  # Pixels of a drawn frame.
_FRAMES = 4  # Frames drawn for each player.
_VIEWS = 4  # Players drawn for each round.
_BODY_WIDTHS = 8, 128  # The range that is accepted, in u.
_ROUNDS_DRAWN = 3


def game_problems(game: Game) -> Iterator[str]:
    """Yields a message for each value of the game description that the model is not made for."""
    if not _BODY_WIDTHS[0] <= game.body_width <= _BODY_WIDTHS[1]:
        yield f"body_width is {game.body_width:g}; scale all lengths, in the tables too, so that it is about 32"


def _tick_problems(game: Game, ticks: Ticks) -> Iterator[str]:
    """Yields a message for each sign of unknown buttons, missing ticks, or wrong units or axes in a tick table."""
    if unknown := ticks.unknown_buttons(game):
        yield f"active holds the unknown button {', '.join(map(repr, unknown))}; list it in the game's buttons"
    if (gaps := np.diff(ticks.offsets) > MAX_GAP_LOOSE).sum() > 0.01 * len(gaps):
        yield f"tick skips ahead in {gaps.sum()} rows, whose clips are left out; number the rows 0, 1, 2, ..."
    if (
        2 < np.ptp(ticks.states.yaw) <= 2 * np.pi + 0.01
        and np.ptp(ticks.states.position[:, :2], axis=0).min() > game.body_width
    ):
        yield "yaw stays within a few degrees, as if it were in radians; convert it to degrees"
    keys = ticks.buttons(game.walk_buttons)[1:]
    moves = np.diff(ticks.states.position[:, :2], axis=0) @ (1, 1j)  # As complex numbers, x + iy.
    yaw = np.radians(ticks.states.yaw[1:])
    walking = (keys == (1, 0, 0, 0)).all(1) & (np.abs(moves) > 0)
    if walking.sum() >= 50:
        agreement = np.mean(np.exp(1j * (np.angle(moves) - yaw))[walking])
        if agreement.real < 0.3:
            yield (
                f"x, y and yaw disagree: with {game.walk_buttons[0]!r} held, the player does not move as it faces; "
                "make z point up, and yaw turn from +x towards +y"
            )


def _video_problems(game_round: Round, slot: int) -> Iterator[str]:
    """Yields a message if a player's video has the wrong frame rate or length, or cannot be decoded to its end."""
    game = game_round.game
    path = game_round.file(slot, "video.mp4")
    found = video.describe(path)
    rate = game.tick_rate / game.ticks_per_source_frame
    needed = game_round.ticks[slot].offsets[-1] // game.ticks_per_source_frame + 1
    if abs(found.rate - rate) > 0.002 * rate:
        yield f"{path}: has {found.rate:g} frames a second, not {rate:g}; correct tick_rate or ticks_per_source_frame"
    elif abs(found.frames - needed) > rate:
        yield f"{path}: has {found.frames} frames, and its tick table covers {needed}; trim the longer one"
    if (decoded := sum(1 for _ in video.decode(path))) < found.frames:
        yield f"{path}: ends after {decoded} of {found.frames} frames; record or copy it again"


def round_problems(game_round: Round) -> Iterator[str]:
    """Yields a message, with the file and the remedy, for each problem of a round.

    `game_round` must have an `on_bad_table` that ignores the error, because bad tick tables are reported here.
    """
    game = game_round.game
    folder = game_round.id.folder(game_round.root)
    known = [game_round.id.player(game_round.root, slot) for slot in range(game.players)]
    for path in sorted(set(folder.glob("player=*")) - set(known)):
        yield f"{path}: is none of the game's {game.players} players; name them {known[0].name} to {known[-1].name}"
    for path in (game_round.file(slot, "ticks.parquet") for slot, player in enumerate(known) if player.exists()):
        try:
            yield from (f"{path}: {problem}" for problem in tables.read_table(path, game).problems)
        except InputError as error:
            yield str(error)
    try:
        slots = list(game_round.ticks)
        _ = game_round.mesh
    except InputError as error:
        yield str(error)
        return
    for slot in slots:
        yield from (
            f"{game_round.ticks[slot].path}: {problem}" for problem in _tick_problems(game, game_round.ticks[slot])
        )
        try:
            if game_round.file(slot, "video.mp4").exists() or not game_round.views:
                yield from _video_problems(game_round, slot)
            if slot in game_round.views and game_round.file(slot, "visibility.npz").exists():
                game_round.views[slot].visibility  # noqa: B018 Reading it checks it.
            if slot in game_round.views and game_round.file(slot, "depth.npz").exists():
                game_round.views[slot].recorded_depth(np.zeros(1, int), (1, 1))
        except InputError as error:
            yield str(error)


def draw_round(game_round: Round) -> Image.Image | None:
    """Draws a row of video frames for each of a few players, with a box around every other player who should be
    visible.

    Returns None if the round has no video.
    """
    game = game_round.game
    rows = []
    for slot in [slot for slot in game_round.views if game_round.file(slot, "video.mp4").exists()][:_VIEWS]:
        path = game_round.file(slot, "video.mp4")
        found = video.describe(path)
        clock = Clock(game_round.game.fps, video_per_latent=1, block=1)
        length = game_round.latent_frames(slot, clock)
        size = _VIEW_HEIGHT, 2 * round(_VIEW_HEIGHT * found.size[1] / found.size[0] / 2)
        segment = game_round.segment(0, length, clock, gap=None)
        boxes = body_boxes(game, segment.states, slot, size)
        visible = game_round.visible(slot, segment)
        # From each part of the recording, choose the frame whose players would best reveal a wrong field of view.
        heights = boxes[..., 3] - boxes[..., 1]
        centres = (boxes[..., 0] + boxes[..., 2]) / size[1] - 1
        score = (
            visible
            * np.minimum(heights, size[0] / 3)
            * (heights < size[0] * 0.8)
            * (np.abs(centres) < 0.8)
            * (0.5 + np.abs(centres))
        ).sum(1)
        parts = np.array_split(np.arange(min(length, found.frames // game.frame_stride)), _FRAMES)
        chosen = [int(part[score[part].argmax()]) for part in parts if len(part)]
        pictures = video.pictures_at(path, size, {game.frame_stride * frame for frame in chosen})
        rows.append([Image.fromarray(pictures[game.frame_stride * frame]) for frame in chosen])
        for frame, picture in zip(chosen, rows[-1], strict=True):
            pen = ImageDraw.Draw(picture)
            pen.text(
                (4, 2),
                f"player {slot}, frame {game.frame_stride * frame}",
                "white",
                stroke_width=1,
                stroke_fill="black",
            )
            for other in np.flatnonzero(visible[frame]):
                pen.rectangle(boxes[frame, other].tolist(), outline="yellow", width=2)
                pen.text(boxes[frame, other, :2] + (4, 2), str(other), "yellow")
    if not rows or not rows[0]:
        return None
    width, height = rows[0][0].size
    sheet = Image.new("RGB", (_FRAMES * (width + 4), len(rows) * (height + 4)))
    for row, column, picture in ((r, c, x) for r, some in enumerate(rows) for c, x in enumerate(some)):
        sheet.paste(picture, (column * (width + 4), row * (height + 4)))
    return sheet


def check_recordings(data: str, out: Path) -> None:
    """Prints every problem of the recordings `data`, and draws a few rounds into the new folder `out`."""
    require_new(out)
    recordings = published.open_recordings(data)
    problems = [f"{recordings.root / layout.GAME}: {problem}" for problem in game_problems(recordings.game)]
    for problem in problems:
        print(problem)
    count = len(problems)
    drawn: list[Path] = []
    for round_id in tqdm(recordings.ids, "Checking", unit="round", delay=2):
        game_round = recordings.round(round_id, on_bad_table=lambda _: None)
        for problem in round_problems(game_round):
            tqdm.write(problem)
            count += 1
        with contextlib.suppress(InputError):  # It has just been reported.
            if len(drawn) < _ROUNDS_DRAWN and (picture := draw_round(game_round)):
                drawn.append(out / f"{round_id}.png")
                with atomic_write(drawn[-1]) as draft:
                    picture.save(draft)
    for line in Sources.of(recordings).left_out():
        print(line)
    if drawn:
        print(f"Look at {', '.join(map(str, drawn))}: each box should hold a player, unless a wall hides it.")
    if count:
        raise InputError(f"{data}: has {count} problem(s), listed above; correct them")
    print(f"{len(recordings.ids)} round(s), of which {len(recordings.split(held_out=True))} held out, have no problem.")
