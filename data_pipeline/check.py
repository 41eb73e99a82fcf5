"""Checking recordings: it lists their problems, and draws where their tick tables put the players in the video."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from data_pipeline.prepare import Sources
from wc_jax.data import published, raycast, tables
from wc_jax.data.rounds import Recording, Round
from wc_jax.data.ticks import MAX_GAP_LOOSE, Ticks
from wc_jax.errors import InputError
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game.clock import Clock
from wc_jax.system import video
from wc_jax.system.files import atomic_write, require_new
from wc_jax.world.players import PlayerState

_VIEW_HEIGHT = 240  # Pixels of a drawn frame.
_FRAMES = 4  # Frames drawn for each player.
_VIEWS = 4  # Players drawn for each round.
_ROUNDS_DRAWN = 3


def _tick_problems(ticks: Ticks) -> Iterator[str]:
    """Yields a message if a tick table misses so many ticks that much of it would be left out."""
    if (gaps := np.diff(ticks.offsets) > MAX_GAP_LOOSE).sum() > 0.01 * len(gaps):
        yield f"tick skips ahead in {gaps.sum()} rows, whose clips are left out; number the rows 0, 1, 2, ..."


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
        yield from (f"{game_round.ticks[slot].path}: {problem}" for problem in _tick_problems(game_round.ticks[slot]))
        try:
            if game_round.file(slot, "video.mp4").exists() or not game_round.views:
                view = Recording(game_round, slot)
                view.video.pictures_at((2, 2), {view.source_frames - 1})  # This decodes it to its end.
            if slot in game_round.views and game_round.file(slot, "visibility.npz").exists():
                game_round.views[slot].visibility  # noqa: B018 Reading it checks it.
            if slot in game_round.views and game_round.file(slot, "depth.npz").exists():
                game_round.views[slot].recorded_depth(np.zeros(1, int), (1, 1))
        except InputError as error:
            yield str(error)


def _depth_pictures(game_round: Round, states: PlayerState, size: tuple[int, int]) -> list[Image.Image]:
    """Draws the mesh's depth as it is seen from each of `states`. Nearer is brighter."""
    game = game_round.game
    assert game_round.mesh is not None
    depth = raycast.map_depth(game, game_round.mesh, np.asarray(states.camera(game)), (size[0] // 4, size[1] // 4))
    shades = np.log(game.far / depth) / np.log(2 * game.far / game.body_width)
    return [Image.fromarray(np.uint8(255 * shade.clip(0, 1))).resize(size[::-1]) for shade in shades]


def draw_round(game_round: Round) -> Image.Image | None:
    """Draws a row of frames for each of a few players, with a box around every other player who should be visible.

    Under the first row is the depth of any mesh in the same cameras. Returns None if the round has no video.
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
        visible = game_round.visible(slot, segment) & segment.states.alive[:, slot, None]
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
        parts = np.array_split(
            np.arange(min(length, game_round.views[slot].source_frames // game.frame_stride)), _FRAMES
        )
        chosen = [int(part[score[part].argmax()]) for part in parts if len(part)]
        pictures = game_round.views[slot].video.pictures_at(size, {game.frame_stride * frame for frame in chosen})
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
        if game_round.mesh is not None and len(rows) == 1 and chosen:
            rows.append(_depth_pictures(game_round, segment.states[np.array(chosen), slot], size))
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
    count = 0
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
