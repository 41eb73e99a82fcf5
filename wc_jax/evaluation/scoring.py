"""Measures videos of a held-out segment against its recording, its labels and its map."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from wc_jax.arrays import Array
from wc_jax.data import raycast
from wc_jax.evaluation import agreement, entities, fights, matching, paint, pictures, positions, scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.evaluation.held_out import EvalExample
from wc_jax.evaluation.pretrained import ClipFeatures, Perceptual, PersonDetector
from wc_jax.game import Game
from wc_jax.weights.state_bundle import StateBundle
from wc_jax.world.frames import stack, take
from wc_jax.world.players import PlayerState

_CLIP_SECONDS = 10
_PERSON_CONFIDENCE = 0.5
_CHANCE_EVERY = 5
_PERCEPTUAL_EVERY = 5  # In video frames. This stride meets every position within a latent frame.


class Video(NamedTuple):
    """The frames and the latents of every view of an example, frame 0 included."""

    pictures: np.ndarray  # [N, T, height, width, 3]
    latents: np.ndarray  # [N, F, H, W, C]
    published: PlayerState | None = None  # [T, P], if the states were predicted


@dataclasses.dataclass(frozen=True)
class MetricModels:
    """The networks that some measures need. Without a network, its measure is left out."""

    state_model: StateBundle | None = None
    perceptual: Perceptual | None = None
    fvd: ClipFeatures | None = None
    detector: PersonDetector | None = None  # Else players are found by their suits, if they have any.
    matcher: matching.Matcher = matching.sift


def ten_second_clips(game: Game, video: np.ndarray) -> list[np.ndarray]:
    """Splits one view after frame 0 into clips of ten seconds, and drops the rest. A shorter video is one clip."""
    length = min(round(_CLIP_SECONDS * game.fps), len(video) - 1)
    return [video[start : start + length] for start in range(1, len(video) - length + 1, length)]


class Scorer:
    """A scorer of one example's videos, which measures the recording only once. `replay` has the example's inputs."""

    def __init__(self, example: EvalExample, models: MetricModels) -> None:
        self._example = example
        self._models = models
        self._game = example.game_round.game
        self._states = example.segment.states
        self._stride = example.segment.clock.video_per_latent
        self.replay = example.game_round.replay(example.slots, example.segment, example.latents[:, :1])
        self._panels = paint.read_panels(example.game_round.id.folder(example.game_round.root))

    @functools.cached_property
    def _detected(self) -> list[entities.Detections]:
        assert self._models.detector
        return list(map(self._models.detector, self._example.recorded))

    def _players(self, view: int, video: Video) -> tuple[Counts, Counts]:
        """Counts the players in one view of `video`, with the person detector or else by their suits.

        The second count is of chance: some frames are scored against the states of half the segment earlier or later.
        """
        game_round, slots, segment, recorded, _ = self._example
        game = self._game
        states = self._given(video)
        slot = slots[view]
        detector = self._models.detector
        if video.published is None:
            share = game_round.screen_share(slot, segment)
        else:  # Players belong where the clients say they are, and there the recording has no labels.
            share = raycast.screen_share(game, game_round.mesh, states, slot)
        times = np.arange(len(share))
        shifted = np.roll(times, len(times) // 2)
        if detector is None:

            def count(shown: np.ndarray, at: np.ndarray) -> Counts:
                frames = video.pictures[view, shown]
                return count_players(game, frames, states[at], teams=self.replay.teams, slot=slot, share=share[at])

            return count(times[1:], times[1:]), count(shifted[::_CHANCE_EVERY], times[::_CHANCE_EVERY])
        gate = segment.by_latent_frame(share > 0).any(1).repeat(self._stride, 0)[self._stride - 1 :]
        found = self._detected[view] if video.pictures is recorded else detector(video.pictures[view])
        rule = entities.Criterion(recorded.shape[2:4], _PERSON_CONFIDENCE, min_side=recorded.shape[2] / 16)

        def judge(detections: entities.Detections) -> Counts:
            truth = self._states, self._detected[view]
            judged = entities.judge(game, rule, slot, gate=gate, recorded=truth, generated=(states, detections))
            return take(judged.counts, slice(1, None))

        return judge(found), judge([found[time] for time in shifted])

    def _fights(self, video: Video) -> np.ndarray:
        """Returns the `fights.terms` of all views. Those of a closed loop cannot be laid over the recording."""
        game_round, slots, _, recorded, _ = self._example
        game = self._game
        total = np.zeros((len(fights.MEASURES), 2), int)
        if game.combat and any(team.suit for team in game.teams) and video.published is None:
            for view, slot in enumerate(slots):
                total += fights.terms(game, game_round.mesh, video.pictures[view], recorded[view], self._states, slot)
        return total

    def _given(self, video: Video) -> PlayerState:
        """Returns the states [T, P] on which `video` was conditioned."""
        return self._states if video.published is None else video.published

    def _read(self, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the state model's positions [N, F - 1, 3] and the depth head's depth [N, T - 1, rows, columns]."""
        state_model = self._models.state_model
        replay = self.replay
        assert state_model
        starts = self._states.position[0, self._example.slots]
        views = zip(replay.infos.map_id, latents, replay.inputs.controls.state_input, starts, strict=True)
        read, depth = zip(
            *(
                positions.read_video(state_model.spec, state_model.params, *view, block=replay.clock.block)
                for view in views
            ),
            strict=True,
        )
        return np.stack(read), np.stack(depth).clip(1, self._game.far)

    def _cameras(self, feet: Array) -> np.ndarray:
        """Returns cameras [N, F, 4, 4] at `feet` [T, P, 3], with the recorded angles. Crouching lowers them."""
        game = self._game
        table = self.replay.players
        states = self._states.replace(position=feet.copy())[:: self._stride]
        if game.crouch_button:
            ducking = table.ticks.buttons[:, :, -1, game.buttons.index(game.crouch_button)]
            states.position[..., 2] -= (game.body_height - game.crouch_height) * ducking
        return np.asarray(states[:, self._example.slots].camera(game)).swapaxes(0, 1)

    def _by_latent(self, depth: np.ndarray) -> np.ndarray:
        """Returns the depth [N, F, rows, columns] at each latent frame's last video frame."""
        return np.insert(depth[:, self._stride - 1 :: self._stride], 0, np.nan, 1)  # No comparison uses frame 0.

    @functools.cached_property
    def _recorded_reading(self) -> tuple[np.ndarray, np.ndarray]:
        return self._read(self._example.latents)

    @property
    def _is_round(self) -> bool:
        return len(self._states.alive) > 2 * _CLIP_SECONDS * self._game.fps

    @functools.cached_property
    def _overlapping(self) -> agreement.Comparisons:
        """The pairs of views whose recorded cameras overlap."""
        state_model = self._models.state_model
        grid = state_model.spec.depth_grid if state_model else self._example.latents.shape[2:4]
        cameras = self._cameras(self._states.position)
        alive = np.asarray(self.replay.players.states.alive[:, self._example.slots].T)
        lengths = [alive.shape[1]] * len(alive)
        return agreement.list_comparisons(self._game, cameras, alive, lengths, grid, is_round=self._is_round)

    @functools.cached_property
    def _rows(self) -> tuple[agreement.Comparisons, np.ndarray]:
        """The depth comparisons, and a mask of those that count. As in the paper, all do in a ten-second window."""
        rows = self._overlapping
        depth = self._by_latent(self._recorded_reading[1])
        counts = agreement.count_cells(self._game, rows, self._cameras(self._states.position), depth)
        return rows, agreement.covisible(rows, counts) | (not self._is_round)

    def _geometry(self, video: Video) -> tuple[np.ndarray, np.ndarray]:
        """Returns the depth agreement [kinds, F - 1, 2] and the position errors [N, F - 1].

        The errors are those of the published positions, or else of those that the state model reads from `video`.
        """
        views, frames = video.latents.shape[:2]
        if self._models.state_model is None:
            return np.zeros((3, frames - 1, 2)), np.full((views, frames - 1), np.nan)
        read, depth = self._recorded_reading if video.latents is self._example.latents else self._read(video.latents)
        rows, kept = self._rows
        counts = agreement.count_cells(
            self._game, rows, self._cameras(self._given(video).position), self._by_latent(depth)
        )
        true, given = (x[self._stride :: self._stride, self._example.slots] for x in (self._states, self._given(video)))
        estimated = read if video.published is None else given.position.swapaxes(0, 1)
        errors = np.linalg.norm(estimated - true.position.swapaxes(0, 1), axis=-1)
        return agreement.by_frame(rows, counts, kept, frames)[:, 1:], np.where(true.alive.T, errors, np.nan)

    def _matches(self, video: Video) -> np.ndarray:
        """Returns the `PairScore` [pairs, 3] of co-visible views, at one instant in each second."""
        rows, kept = self._rows if self._models.state_model else (self._overlapping, True)
        every = max(round(self._game.fps / self._stride), 1)
        chosen = rows.take(kept & (rows.kind == agreement.BETWEEN) & (rows.a < rows.b) & (rows.frame % every == 0))
        cameras = self._cameras(self._states.position)
        chosen = chosen.take(np.argsort(chosen.frame, kind="stable"))
        pairs = zip(np.stack([chosen.a, chosen.b], 1), chosen.frame, strict=True)
        score = functools.partial(matching.score_pair, self._game, self._models.matcher)
        found = [score(video.pictures[views, self._stride * frame], cameras[views, frame]) for views, frame in pairs]
        if self._models.matcher is matching.sift and video.pictures.shape[3] < matching.MIN_WIDTH:
            found = [pair._replace(rotation_error=np.nan) for pair in found]  # It would be no better than chance.
        return np.reshape(found, (-1, len(matching.PairScore._fields)))

    def score(self, video: Video) -> scores.SegmentMeasures:
        """Returns all measures of `video` after frame 0, which is given. The recording is not compared with itself."""
        game = self._game
        models = self._models
        recorded = self._example.recorded
        mesh = self._example.game_round.mesh
        likeness = np.full((3, len(recorded), recorded.shape[1] - 1), np.nan)
        for view, pair in enumerate(zip(video.pictures[:, 1:], recorded[:, 1:], strict=True)):
            if video.pictures is not recorded:
                likeness[:2, view] = pictures.frame_error(*pair), pictures.ssim(*pair)
            if video.pictures is not recorded and models.perceptual:
                likeness[2, view, ::_PERCEPTUAL_EVERY] = models.perceptual(*(x[::_PERCEPTUAL_EVERY] for x in pair))
        players, by_chance = stack(self._players(view, video) for view in range(len(recorded)))
        by_slot = dict(zip(self._example.slots, video.pictures, strict=True))
        sights = paint.sights(game, mesh, self._panels, self._given(video), by_slot) if mesh else paint.Sights()
        clips = (clip for view in video.pictures for clip in ten_second_clips(game, view))
        features = np.stack(list(map(models.fvd, clips))) if models.fvd else None
        return scores.SegmentMeasures(
            likeness[0],
            likeness[1],
            likeness[2],
            players,
            *self._geometry(video),
            sights,
            features,
            scores.f1_terms(by_chance),
            self._matches(video),
            self._fights(video),
        )

    def track(self, published: PlayerState) -> scores.TrackingMeasures:
        """Measures how a closed loop's `published` states [T, P] keep to the recording and the map.

        The round must have a mesh.
        """
        game = self._game
        mesh = self._example.game_round.mesh
        rows = []
        assert mesh is not None
        walls = mesh.floor_plan(float(published.position[0, self._example.slots[0], 2]) + game.eye_height)
        for slot, depth in zip(self._example.slots, self._recorded_reading[1], strict=True):
            states = self._states[1:, slot]
            path = published.position[1:, slot]
            true_depth = raycast.map_depth(game, mesh, np.asarray(states.camera(game)), depth.shape[1:])
            alone = positions.dead_reckoning(game, take(self.replay.players, np.s_[:, slot]))
            truth, *tracks = (x[self._stride - 1 :: self._stride] for x in (states.position, path, alone))
            errors = np.linalg.norm(np.stack(tracks) - truth, axis=-1)
            rows.append((*errors, positions.on_floor(walls, path[:, :2]), scores.depth_accuracy(depth, true_depth)))
        return scores.TrackingMeasures(*map(np.stack, zip(*rows, strict=True)))
