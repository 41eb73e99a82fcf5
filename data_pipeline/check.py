"""Finding what is wrong with recordings, and drawing where their tables put the players."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from data_pipeline import tables
from data_pipeline.rounds import Round
from data_pipeline.ticks import LOOSE, Ticks
from wc_jax import video
from wc_jax.errors import InputError
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import Game, video_frames

_VIEW_HEIGHT, _FRAMES, _VIEWS = 240, 4, 4
_BODY_WIDTHS = 8, 128


def game_problems(game: Game) -> Iterator[str]:
    if not _BODY_WIDTHS[0] <= game.body_width <= _BODY_WIDTHS[1]:
        yield f"body_width is {game.body_width:g}; scale all lengths, in the tables too, so that it is about 32"


def _tick_problems(game: Game, ticks: Ticks) -> Iterator[str]:
    if unknown := ticks.unknown_buttons(game):
        yield f"active holds the unknown button {', '.join(map(repr, unknown))}; list it in the game's buttons"
    if (gaps := np.diff(ticks.offsets) > LOOSE).sum() > 0.01 * len(gaps):
        yield f"tick skips ahead in {gaps.sum()} rows, whose clips are left out; number the rows 0, 1, 2, ..."
    if (
        2 < np.ptp(ticks.states[:, 3]) <= 2 * np.pi + 0.01
        and np.ptp(ticks.states[:, :2], axis=0).min() > game.body_width
    ):
        yield "yaw stays within a few degrees, as if it were in radians; convert it to degrees"
    keys = ticks.buttons(game.walk_buttons)[1:]
    moves, yaw = np.diff(ticks.states[:, :2], axis=0) @ (1, 1j), np.radians(ticks.states[1:, 3])
    walking = (keys == (1, 0, 0, 0)).all(1) & (np.abs(moves) > 0)
    if walking.sum() >= 50:
        agreement = np.mean(np.exp(1j * (np.angle(moves) - yaw))[walking])
        if agreement.real < 0.3:
            yield (
                f"x, y and yaw disagree: with {game.walk_buttons[0]!r} held, the player does not move as it faces; "
                "make z point up, and yaw turn from +x towards +y"
            )


def _video_problems(played: Round, slot: int) -> Iterator[str]:
    game, path = played.game, played.file(slot, "video.mp4")
    found, rate = video.describe(path), game.tick_rate / game.ticks_per_source_frame
    needed = played.ticks[slot].offsets[-1] // game.ticks_per_source_frame + 1
    if abs(found.rate - rate) > 0.002 * rate:
        yield f"{path}: has {found.rate:g} frames a second, not {rate:g}; correct tick_rate or ticks_per_source_frame"
    elif abs(found.frames - needed) > rate:
        yield f"{path}: has {found.frames} frames, and its tick table covers {needed}; trim the longer one"
    if (decoded := sum(1 for _ in video.decode(path))) < found.frames:
        yield f"{path}: ends after {decoded} of {found.frames} frames; record or copy it again"


def round_problems(played: Round) -> Iterator[str]:
    """`played` must tolerate bad tables, which are reported here."""
    game, folder = played.game, played.id.folder(played.root)
    known = [played.id.player(played.root, slot) for slot in range(game.players)]
    for path in sorted(set(folder.glob("player=*")) - set(known)):
        yield f"{path}: is none of the game's {game.players} players; name them {known[0].name} to {known[-1].name}"
    for path in (played.file(slot, "ticks.parquet") for slot, player in enumerate(known) if player.exists()):
        try:
            yield from (f"{path}: {problem}" for problem in tables.read_table(path, game).problems)
        except InputError as error:
            yield str(error)
    try:
        slots, _ = list(played.ticks), played.mesh
    except InputError as error:
        yield str(error)
        return
    for slot in slots:
        yield from (f"{played.ticks[slot].path}: {problem}" for problem in _tick_problems(game, played.ticks[slot]))
        try:
            if played.file(slot, "video.mp4").exists() or not played.views:
                yield from _video_problems(played, slot)
            if slot in played.views and played.file(slot, "visibility.npz").exists():
                played.views[slot].visibility  # noqa: B018 Reading it checks it.
            if slot in played.views and played.file(slot, "depth.npz").exists():
                played.views[slot].recorded_depth(np.zeros(1, int), (1, 1))
        except InputError as error:
            yield str(error)


def draw_round(played: Round) -> Image.Image | None:
    """A row of frames for a few players, with a box around each other player who should be in sight."""
    game, rows = played.game, []
    for slot in [slot for slot in played.views if played.file(slot, "video.mp4").exists()][:_VIEWS]:
        path = played.file(slot, "video.mp4")
        found, length = video.describe(path), played.latent_frames(slot)
        size = _VIEW_HEIGHT, 2 * round(_VIEW_HEIGHT * found.size[1] / found.size[0] / 2)
        stretch = played.stretch(0, length, gap=None)
        boxes, visible = body_boxes(game, stretch.states, slot, size), played.visible(slot, stretch)
        # In each part of the recording, the frame whose players are best placed to show a wrong field of view.
        heights, centres = boxes[..., 3] - boxes[..., 1], (boxes[..., 0] + boxes[..., 2]) / size[1] - 1
        telling = (
            visible
            * np.minimum(heights, size[0] / 3)
            * (heights < size[0] * 0.8)
            * (np.abs(centres) < 0.8)
            * (0.5 + np.abs(centres))
        ).sum(1)
        parts = np.array_split(np.arange(min(video_frames(length), found.frames // game.frame_stride)), _FRAMES)
        chosen = [int(part[telling[part].argmax()]) for part in parts if len(part)]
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
