"""One recorded round: its tick tables, its videos and its labels, which are computed where none are stored."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import numpy as np

from wc_jax.client.block import PlayerInputs
from wc_jax.client.replay import Replay
from wc_jax.data import controls, labels, lives, meshes, opencs2_lists, raycast, screen, sight_lines
from wc_jax.data.layout import RoundId
from wc_jax.data.ticks import MAX_GAP_LOOSE, Ticks, read_ticks, with_recalled_jumps
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.system.video import Reader, describe
from wc_jax.world import table, visibility
from wc_jax.world.controls import Controls
from wc_jax.world.frames import PlayerInfo, stack
from wc_jax.world.players import PlayerState

_DEPTH_TEST_GRID = 24, 42  # The rows and columns at which recorded depth is tested for visibility.
_LENGTH_SLACK = 2  # Source frames by which a video's length may differ from its tick table's.


class Segment(NamedTuple):
    """Consecutive video frames of a round, for all players."""

    source_frames: np.ndarray  # [T]
    players: list[controls.PlayerFrames]  # By slot.
    clock: Clock

    @property
    def states(self) -> PlayerState:
        """Every player's state in each video frame, [T, P]."""
        return stack((player.states for player in self.players), 1)

    @property
    def table(self) -> table.PlayerTable:
        """The player table of the segment: every player's states and inputs, by latent frame."""
        everyone = stack(self.players, 1)
        return table.from_video_frames(everyone.states, everyone.ticks, everyone.weapons, self.clock.video_per_latent)

    def by_latent_frame(self, rows: np.ndarray) -> np.ndarray:
        """Groups a row [T, ...] for each of the segment's video frames as [F, V, ...]."""
        return table.by_latent_frame(rows, self.clock.video_per_latent)


class Recording:
    """One player's video, latents and labels in a round. Labels are read or computed once, when first needed."""

    def __init__(self, game_round: "Round", slot: int) -> None:
        self._round = game_round
        self._game = game_round.game
        self._slot = slot
        self.file = functools.partial(game_round.file, slot)

    @functools.cached_property
    def source_frames(self) -> int:
        """The length of the video in source frames.

        It raises an error unless that is the length of the player's tick table, or of the round for one who dies early.
        """
        game = self._game
        path = self.file("video.mp4")
        seconds = describe(path).seconds
        frames = round(seconds * game.source_rate)
        listed = opencs2_lists.listed(self._round.root, self._round.id, self._slot)
        if listed and (frames, path.stat().st_size) != listed[1:]:
            raise InputError(
                f"{path}: has {frames} frames in {path.stat().st_size} bytes, and OpenCS2's index says "
                f"{listed.video_frames} in {listed.media_bytes}; fetch it again, or remove it"
            )
        lengths = {slot: x.offsets[-1] // game.ticks_per_source_frame + 1 for slot, x in self._round.ticks.items()}
        wanted = lengths[self._slot]
        gap = min(abs(frames - wanted), abs(frames - max(lengths.values())))
        if gap > _LENGTH_SLACK + game.ticks_after_round // game.ticks_per_source_frame:
            raise InputError(
                f"{path}: lasts {seconds:.2f} s, and its tick table {wanted / game.source_rate:.2f} s at a "
                f"tick_rate of {game.tick_rate:g}; correct that, or cut both to the same first and last instant"
            )
        return frames

    def latent_frames(self, clock: Clock) -> int:
        """Returns the latent frames that both the video and the tick table have. A video may end a little earlier."""
        in_video = (self.source_frames - 1) // (self._game.frame_stride * clock.video_per_latent) + 1
        return min(in_video, self._round.latent_frames(self._slot, clock))

    @property
    def video(self) -> Reader:
        """The video, by source frame. Every use of it comes through here, and so is checked."""
        _ = self.source_frames
        return Reader(self.file("video.mp4"), self._game.source_rate)

    @functools.cached_property
    def _scan(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The result of `screen.scan` for the video, or None in a game without screen effects."""
        return screen.scan(self.video) if self._game.screen_effects else None

    @functools.cached_property
    def observer(self) -> tuple[labels.Labels, labels.Labels]:
        """The flash labels and the scope labels, from files or else from the video. Empty labels mean unknown."""
        flash = self.file("flash.npz")
        scope = self.file("scope.npz")
        if flash.exists() or scope.exists() or not self.file("video.mp4").exists() or self._scan is None:
            flash_labels, scope_labels = (labels.read_labels(path) if path.exists() else {} for path in (flash, scope))
            return flash_labels, scope_labels
        gray = self._scan[0]
        return screen.flash_labels(gray), screen.scope_labels(self._game, gray, self._round.ticks[self._slot])

    @functools.cached_property
    def _depth(self) -> np.ndarray:
        """The recorded depth, [source frames, rows, columns]."""
        path = self.file("depth.npz")
        depth = labels.read_labels(path, "depth")["depth"]
        if depth.ndim != 3 or not depth.size or not (depth > 0).all():
            raise InputError(f"{path}: depth must be positive numbers [frames, rows, columns]; correct it")
        return self._game.scale * depth

    def recorded_depth(self, source_frames: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """Returns the recorded depth [T, rows, columns] in u, at `source_frames` [T] and the cell centres of `grid`."""
        if source_frames[-1] >= len(self._depth):
            raise InputError(f"{self.file('depth.npz')}: ends after {len(self._depth)} frames; export all of them")
        rows, columns = (
            (2 * np.arange(n) + 1) * size // (2 * n) for n, size in zip(grid, self._depth.shape[1:], strict=True)
        )
        return self._depth[np.ix_(source_frames, rows, columns)].astype(np.float32).clip(1, self._game.far)

    def _made_visibility(self) -> labels.Labels:
        """Computes visibility labels by casting rays. Without a mesh, any recorded depth tells who is behind a wall."""
        game = self._game
        ticks = self._round.ticks
        mesh = meshes.opaque(self._round.root, self._round.id.map, game.scale)
        frames = ticks[self._slot].offsets[-1] // game.ticks_per_source_frame + 1
        scoped = np.zeros(frames, bool)
        if self._scan is not None:
            frames = len(self._scan[1])
            scoped = self._scan[1]
        players = sight_lines.tracks(game, ticks, frames)
        probes = sight_lines.cast_probes(game, mesh, players, self._slot, scoped)
        # Only recorded players must be known. The authors label nothing in a round that lacks a recording, which would
        # teach the model that nobody is there.
        made = sight_lines.labels(probes, players.known[:, list(ticks)])
        if mesh is None and self.file("depth.npz").exists():
            depth = self.recorded_depth(np.arange(min(frames, len(self._depth))), _DEPTH_TEST_GRID)
            states = players.states[: len(depth)]
            test = jax.jit(jax.vmap(functools.partial(visibility.visible_players, game)))
            seen = test(states[:, self._slot].camera(game), depth, states.position)
            made["_binary_visible"][:, : len(depth)] &= np.asarray(seen).T
        return made

    @functools.cached_property
    def visibility(self) -> labels.Labels:
        """The visibility labels [P, source frames], from `visibility.npz` or else computed."""
        path = self.file("visibility.npz")
        if not path.exists():
            return self._made_visibility()
        found = labels.read_labels(path, "_binary_visible")
        found = {"_binary_eval_valid": np.ones_like(found["_binary_visible"]), **found}
        shape = found["_binary_visible"].shape
        if shape[:-1] != (self._game.players,) or not shape[-1] or found["_binary_eval_valid"].shape != shape:
            raise InputError(f"{path}: its arrays must be [{self._game.players} players, frames]; correct them")
        return found

    def pictures(self, config: AutoencoderConfig, frames: int) -> Iterator[np.ndarray]:
        """Yields the first `frames` video frames, resized as the autoencoder of `config` takes them."""
        return self.video.pictures(config.size, frames, stride=self._game.frame_stride, bilinear=config.bilinear)

    def picture_windows(self, config: AutoencoderConfig, starts: Sequence[int], count: int) -> Iterator[np.ndarray]:
        """Yields `count` video frames from each of the increasing `starts` on. The video is decoded only once."""
        window: collections.deque[np.ndarray] = collections.deque(maxlen=count)
        for start, picture in enumerate(self.pictures(config, starts[-1] + count), 1 - count):
            window.append(picture)
            if start in starts:
                yield np.stack(window)

    def cached_latents(self, config: AutoencoderConfig, frames: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the first source frame and the latents [frames, H, W, C] of each window in the authors' cache."""
        path = self.file("latents.npz")
        height, width, channels = config.latent_shape
        if config.local:
            raise InputError(f"{path}: holds Wan2.2 latents; use a model or an --autoencoder of that latent space")
        with labels.open_archive(path) as archive:
            for name in sorted(filter(lambda name: name.removeprefix("win_").isdecimal(), archive)):
                window = archive[name]
                if window.shape[:1] + window.shape[2:] != (1, channels, height, width) or window.shape[1] < frames:
                    wanted = [1, frames, channels, height, width]
                    raise InputError(f"{path}: {name} is {list(window.shape)}, not {wanted}; use a model of its size")
                yield int(name.removeprefix("win_")), np.moveaxis(window[0, :frames], 1, -1)

    def first_latent(self, autoencoder: Autoencoder) -> np.ndarray:
        """Returns latent frame 0 as [1, H, W, C], from the latent cache if it is there, or else from the video."""
        if self.file("latents.npz").exists():
            start, latents = next(self.cached_latents(autoencoder.config, 1), (None, np.zeros(0)))
            if start == 0:
                return latents.astype(np.float32)
        return np.asarray(autoencoder.encode(np.stack(list(self.pictures(autoencoder.config, 1)))))


@dataclasses.dataclass(frozen=True)
class Round:
    """A recorded round in the folder of recordings `root`. Its files are read when they are first needed."""

    root: Path
    game: Game
    id: RoundId
    # If given, this receives the error of a bad tick table, whose player then counts as absent. Otherwise it is raised.
    on_bad_table: Callable[[InputError], None] | None = None

    def file(self, slot: int, name: str) -> Path:
        """Returns the path of a player's file, which may not exist."""
        return self.id.file(self.root, slot, name)

    def _read_ticks(self, slot: int) -> Ticks:
        ticks = read_ticks(self.file(slot, "ticks.parquet"), self.game)
        listed = opencs2_lists.listed(self.root, self.id, slot)
        if listed and ticks.first_tick != listed.capture_start_tick:
            raise InputError(
                f"{ticks.path}: begins at tick {ticks.first_tick}, and its video at {listed.capture_start_tick}; "
                "fetch it again, or remove this player"
            )
        return ticks

    @functools.cached_property
    def ticks(self) -> dict[int, Ticks]:
        """The players' tick tables, by slot. A slot that nobody plays is left out."""
        tables = {}
        for slot in (slot for slot in range(self.game.players) if self.id.player(self.root, slot).exists()):
            try:
                tables[slot] = self._read_ticks(slot)
            except InputError as error:
                if self.on_bad_table is None:
                    raise
                self.on_bad_table(error)
        if not tables:
            raise InputError(f"{self.id.folder(self.root)}: has no tick table; add folders such as player=00")
        if len({ticks.first_tick for ticks in tables.values()}) != 1:
            raise InputError(f"{self.id.folder(self.root)}: its players must start at one tick; trim their tables")
        return tables

    @functools.cached_property
    def views(self) -> dict[int, Recording]:
        """The recordings, by slot, of the players who have a video or latents."""
        names = "video.mp4", "latents.npz"
        return {slot: Recording(self, slot) for slot in self.ticks if any(self.file(slot, n).exists() for n in names)}

    @functools.cached_property
    def _recalled(self) -> dict[int, Ticks]:
        """The tick tables with recalled jumps, as the generator takes them. The state model takes them as recorded."""
        return {slot: with_recalled_jumps(ticks, self.game) for slot, ticks in self.ticks.items()}

    @functools.cached_property
    def mesh(self) -> raycast.Mesh | None:
        """The solid mesh of the round's map, or None if the recordings have none."""
        mesh = meshes.solid(self.root, self.id.map, self.game.scale)
        if mesh is not None:
            feet = np.concatenate([ticks.states.position[:: self.game.substeps * 16] for ticks in self.ticks.values()])
            meshes.require_floor(meshes.solid_path(self.root, self.id.map), mesh, self.game, feet)
        return mesh

    def latent_frames(self, slot: int, clock: Clock) -> int:
        """Returns the length of a player's recording in latent frames, cut to frame 0 and whole blocks."""
        ticks = self.ticks[slot]
        span = self.game.substeps
        frames = ticks.covered(np.arange(0, ticks.offsets[-1] + span, span), span, MAX_GAP_LOOSE)
        return 1 + (frames - 1) // clock.block_frames * clock.block

    def lives(self, slot: int, clock: Clock) -> list[range]:
        """Returns the latent frames of each of a player's lives. Without respawns, the whole recording is one life."""
        length = self.latent_frames(slot, clock)
        if not self.game.respawns:
            return [range(length)]
        return lives.spans(self.ticks[slot], self.game.substeps * clock.video_per_latent, length)

    def players_with_history(self, segment: Segment) -> table.PlayerTable:
        """Returns the table of `segment` with its history. Where players respawn, it has earlier deaths' corpses."""
        players = jax.device_get(table.with_history(self.game, segment.table.without_path()))
        if not self.game.respawns:
            return players
        start = int(segment.source_frames[0]) * self.game.ticks_per_source_frame
        return lives.with_corpses(players, self.ticks, start, self.game.substeps * segment.clock.video_per_latent)

    def info(self, slot: int) -> PlayerInfo:
        """Returns a player's slot, every player's team and the map's index. An empty slot has team 0."""
        teams = [self.ticks[other].team if other in self.ticks else 0 for other in range(self.game.players)]
        map_id = [m.name for m in self.game.maps].index(self.id.map)
        return PlayerInfo(*(np.asarray(value, np.int32) for value in (slot, teams, map_id)))

    def segment(self, start: int, latent_frames: int, clock: Clock, *, gap: float | None = MAX_GAP_LOOSE) -> Segment:
        """Returns the video frames that make up `latent_frames` latent frames, from source frame `start` on.

        It raises `MisalignedError` if rows of a tick table are more than `gap` ticks apart there, unless `gap` is None.
        """
        frames = clock.video_frames(latent_frames)
        players = [
            controls.player_frames(self._recalled[slot], self.game, start, frames, gap=gap)
            if slot in self.ticks
            else controls.absent_player(self.game, frames)
            for slot in range(self.game.players)
        ]
        return Segment(start + self.game.frame_stride * np.arange(frames), players, clock)

    def visible(self, slot: int, segment: Segment) -> np.ndarray:
        """Returns which players the one in `slot` sees in each video frame of `segment`, [T, P]."""
        return labels.visibility(self.views[slot].visibility, segment.source_frames)[0]

    def screen_share(self, slot: int, segment: Segment) -> np.ndarray:
        """Returns the fraction of the image of `slot` that each player fills, [T, P]. Only scoring needs it."""
        if (share := self.views[slot].visibility.get("share")) is not None:
            return share[:, segment.source_frames].T
        return raycast.screen_share(self.game, self.mesh, segment.states, slot) * self.visible(slot, segment)

    def controls(self, slot: int, segment: Segment) -> Controls:
        """Returns a player's own controls during `segment`, by latent frame."""
        view = self.views[slot]
        own = segment.players[slot]
        length = view.visibility["_binary_visible"].shape[1]
        stride = segment.clock.video_per_latent
        signals = labels.observer_signals(*view.observer, segment.source_frames, length, video_per_latent=stride)
        buttons, turns, weapon = map(segment.by_latent_frame, (own.buttons, own.turns, own.weapons))
        ticks = controls.state_model_input(
            self.ticks[slot], self.game, segment.source_frames[0], len(weapon), video_per_latent=stride, gap=None
        )
        return Controls(buttons, turns, weapon, signals, labels.tan_half_fov(self.game, signals, weapon[:, -1]), ticks)

    def video(self, slot: int, size: tuple[int, int], frames: int, *, start: int = 0) -> np.ndarray:
        """Returns `frames` video frames of a player's video, resized to `size`."""
        return (self.views.get(slot) or Recording(self, slot)).video.read(
            size, frames, start=start, stride=self.game.frame_stride
        )

    def replay(self, slots: list[int], segment: Segment, first_latents: np.ndarray) -> Replay:
        """Returns `segment` as the inputs of clients in `slots`, who start from `first_latents` [N, 1, H, W, C]."""
        chex.assert_shape(first_latents, (len(slots), 1, None, None, None))

        def client(slot: int) -> tuple[PlayerInfo, PlayerInputs]:
            visible = segment.by_latent_frame(self.visible(slot, segment)).any(1)
            return self.info(slot), PlayerInputs(self.controls(slot, segment), visible)

        infos, inputs = stack(map(client, slots))
        return Replay(infos, np.asarray(first_latents), inputs, segment.table, segment.clock)

    def first_latents(self, slots: list[int], autoencoder: Autoencoder, start: int = 0) -> np.ndarray:
        """Returns latent frame 0 of the players in `slots` [N, 1, H, W, C], if they begin at source frame `start`."""
        if start:
            return np.stack([autoencoder.encode(self.video(n, autoencoder.config.size, 1, start=start)) for n in slots])
        return np.stack([self.views[slot].first_latent(autoencoder) for slot in slots])
