"""Where players begin: a picture and a pose each, made by hand or taken from a recorded round."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from wc_jax.api import actions
from wc_jax.client.block import PlayerInputs
from wc_jax.client.replay import Replay
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.world.controls import Controls, ObserverSignals
from wc_jax.world.frames import PlayerInfo, stack, take
from wc_jax.world.players import PlayerState
from wc_jax.world.table import PlayerTable

_ASPECT_TOLERANCE = 0.05
_MAP_MARGIN = 0.25  # Players may not have been everywhere, so a start may lie this share of the extent beyond it.
_START_GAP = 2.0  # The least distance between random starts, in body widths.
_DRAWS = 20  # The most draws for each of them.


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """Where a player begins, at rest.

    Attributes:
        frame: What the player sees there: RGB pixels [height, width, 3] as uint8, a PIL image, or an image file. It is
            resized to the model's frames, whose shape it must have.
        pose: x, y and z of the feet, and yaw and pitch in degrees.
        team: An id from `model.game.teams`. By default the players join the teams in turn.
        weapon: A name from `model.game.weapons`. By default it is its team's, or else the first.
        latent: The frame's latent [H, W, C], if it is at hand. Then `frame` is not encoded.
    """

    frame: Any
    pose: Sequence[float] | np.ndarray
    team: int | None = None
    _: dataclasses.KW_ONLY
    weapon: str | None = None
    latent: np.ndarray | None = dataclasses.field(default=None, repr=False)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip its values to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"frame: has Pillow's mode {image.mode}, whose range is not known; convert it to 8 bits")
    return image.convert("RGB")


def _image(frame: Any) -> Image.Image:
    if isinstance(frame, str | os.PathLike):
        try:
            with Image.open(os.path.expanduser(frame)) as file:
                return _rgb(ImageOps.exif_transpose(file))
        except (OSError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", None) or "it is damaged, too large, or no picture"
            raise InputError(f"{frame}: cannot be read as a frame ({cause}); name a PNG or JPEG file") from None
    if isinstance(frame, Image.Image):
        return _rgb(frame)
    pixels = np.asarray(frame)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise InputError(f"frame: is {pixels.dtype} {list(pixels.shape)}; pass uint8 [height, width, 3], from 0 to 255")
    return Image.fromarray(pixels[..., :3])


def _latent(autoencoder: Autoencoder, start: Start) -> np.ndarray:
    """Returns the start's latent frame, [1, H, W, C]."""
    if start.latent is not None:
        if np.shape(start.latent) != autoencoder.config.latent_shape:
            raise InputError(f"latent: is {np.shape(start.latent)}; pass one of {autoencoder.config.latent_shape}")
        if not np.isfinite(start.latent).all():
            raise InputError("latent: has values that are not finite; leave it out, and the frame is encoded")
        return np.asarray(start.latent, np.float32)[None]
    image = _image(start.frame)
    height, width = autoencoder.config.size
    if abs(image.width / image.height * height / width - 1) > _ASPECT_TOLERANCE:
        raise InputError(
            f"frame: is {image.width} x {image.height}, which is not the shape of the model's {width} x {height}; "
            "crop it, or take it with the game's field of view"
        )
    return np.asarray(autoencoder.encode(np.asarray(image.resize((width, height), Image.Resampling.BOX))[None]))


def _state(game: Game, start: Start) -> PlayerState:
    try:
        pose = np.asarray(start.pose, np.float32)
    except (TypeError, ValueError):
        pose = np.zeros(0, np.float32)
    if pose.shape != (5,) or not np.isfinite(pose).all():
        raise InputError(f"pose: is {start.pose!r:.60}; pass five numbers, which are x, y, z, yaw and pitch")
    state = PlayerState.from_columns(np.append(pose, np.float32(1)))
    limit = game.pitch_limit if game.max_pitch_per_frame else 0
    if abs(state.pitch) > limit:
        raise InputError(
            f"pose: a player of {game.name} cannot have a pitch of {state.pitch:g}; keep it within {limit:g}"
        )
    return state


def _team(game: Game, start: Start, slot: int) -> int:
    ids = [team.id for team in game.teams]
    if start.team is not None and start.team not in ids:
        raise InputError(f"team: {game.name} has no team {start.team!r}; choose from {', '.join(map(str, ids))}")
    return ids[slot % len(ids)] if start.team is None else start.team


def first_frame(
    game: Game, clock: Clock, autoencoder: Autoencoder, starts: Sequence[Start], *, map_name: str
) -> Replay:
    """Returns frame 0 of a round in which each of `starts` is a client."""
    maps = [m.name for m in game.maps]
    count = len(starts)
    slots = np.arange(count, dtype=np.int32)
    teams = np.array([_team(game, start, slot) for slot, start in enumerate(starts)], np.int32)
    infos = PlayerInfo(slots, np.tile(teams, (count, 1)), np.full(count, maps.index(map_name), np.int32))

    known = np.int32(game.screen_effects)  # Where a view can be flashed or scoped, it is known to be neither.
    signals = ObserverSignals(np.int32(0), known, np.int32(0), np.int32(0), known)
    usual = Controls(None, None, np.zeros(1, np.int32), signals, np.array(game.tan_half_fov, np.float32))
    issued = {team.id: team.weapon for team in game.teams}
    held = (start.weapon or issued[team] for start, team in zip(starts, teams.tolist(), strict=True))
    at_rest = ([actions.Action(weapon=weapon)] * clock.video_per_latent for weapon in held)
    controls, ticks = zip(
        *(actions.encode(game, frame, usual, clock.video_per_latent) for frame in at_rest), strict=True
    )

    states = take(stack(_state(game, start) for start in starts), None)
    weapons = np.stack([own.weapon[:, -1] for own in controls], 1)
    table = PlayerTable(states, stack(ticks, 1), weapons).with_still_path(clock.video_per_latent)
    inputs = PlayerInputs(stack(controls), np.zeros((count, 1, count), bool))
    latents = np.stack([_latent(autoencoder, start) for start in starts])
    return Replay(infos, latents, inputs, table, clock)


def require_on_map(game: Game, extent: np.ndarray, start: Start) -> None:
    """Raises an error if a start is far outside the `extent` [2, 3] of the map that a model has learnt."""
    margin = _MAP_MARGIN * np.ptp(extent, axis=0) + (game.body_width, game.body_width, game.body_height)
    for axis, value, low, high, room in zip("xyz", _state(game, start).position, *extent, margin, strict=True):
        if not low - room <= value <= high + room:
            raise InputError(f"pose: its {axis} of {value:g} is off the map; keep it from {low:.0f} to {high:.0f}")


def _lived(game_round: Round, slot: int, clock: Clock) -> list[int]:
    """Returns the source frames, one for each latent frame, in which a player is alive and has a picture."""
    if not game_round.file(slot, "video.mp4").exists():
        return [0]
    step = game_round.game.frame_stride * clock.video_per_latent
    return [step * frame for life in game_round.lives(slot, clock) for frame in life] or [0]


def _start_at(game_round: Round, slot: int, time: int, clock: Clock, autoencoder: Autoencoder) -> Start:
    """Returns where a player was in the source frame `time`."""
    game = game_round.game
    own = game_round.segment(time, 1, clock, gap=None).players[slot]
    if game_round.file(slot, "video.mp4").exists():
        latent = None
        frame = game_round.video(slot, autoencoder.config.size, 1, start=time)[0]
    else:
        latent = game_round.views[slot].first_latent(autoencoder)[0]
        frame = np.asarray(autoencoder.decode(latent[None, None])[0][0, 0])
    team = game_round.ticks[slot].team
    known_team = team if team in (t.id for t in game.teams) else None
    return Start(frame, own.states[0].pose(), known_team, weapon=game.weapons[own.weapons[0]], latent=latent)


def recorded_starts(game_round: Round, clock: Clock, autoencoder: Autoencoder, count: int) -> list[Start]:
    """Returns where `count` players of a round began. Any beyond those that it has begin where one was later on."""
    slots = list(game_round.views)
    laps = -(-count // max(len(slots), 1))
    if laps > 1:
        slots = [slot for slot in slots if game_round.file(slot, "video.mp4").exists()] or slots
    if not slots or (laps > 1 and not game_round.file(slots[0], "video.mp4").exists()):
        raise InputError(f"players: round {game_round.id} has {len(slots)} view(s); ask for fewer, or pass starts")
    starts = []
    for index in range(count):
        lap, place = divmod(index, len(slots))
        lived = _lived(game_round, slots[place], clock)
        starts.append(_start_at(game_round, slots[place], lived[len(lived) * lap // (laps + 1)], clock, autoencoder))
    return starts


def random_starts(
    game_round: Round, clock: Clock, autoencoder: Autoencoder, count: int, rng: np.random.Generator
) -> list[Start]:
    """Returns starts for `count` players who join the teams in turn, each where one of that team was at some time."""
    game = game_round.game
    starts: list[Start] = []
    for _ in range(_DRAWS * count if game_round.views else 0):
        team = game.teams[len(starts) % len(game.teams)].id
        slots = [slot for slot in game_round.views if game_round.ticks[slot].team == team] or list(game_round.views)
        slot = int(rng.choice(slots))
        start = _start_at(game_round, slot, int(rng.choice(_lived(game_round, slot, clock))), clock, autoencoder)
        if all(math.dist(start.pose[:3], other.pose[:3]) > _START_GAP * game.body_width for other in starts):
            starts.append(dataclasses.replace(start, team=team))
        if len(starts) == count:
            return starts
    raise InputError(f"players: round {game_round.id} has no room for {count}; ask for fewer, or pass starts")
