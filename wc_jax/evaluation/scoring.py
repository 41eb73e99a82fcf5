"""Measures videos of a held-out segment against its recording, its labels and its map."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from wc_jax.data import raycast
from wc_jax.evaluation import agreement, entities, paint, pictures, positions, scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.evaluation.held_out import EvalExample
from wc_jax.evaluation.pretrained import ClipFeatures, Perceptual, PersonDetector
from wc_jax.game import Game
from wc_jax.weights.state_bundle import StateBundle
from wc_jax.world.frames import stack, take
from wc_jax.world.players import PlayerState

_CLIP_SECONDS = 10
_PERSON_CONFIDENCE = 0.5
_LPIPS_EVERY = 5  # In video frames. This stride meets every position within a latent frame.


class Video(NamedTuple):
    """The frames and the latents of every view of an example, frame 0 included."""

    pictures: np.ndarray  # [N, T, height, width, 3]
    latents: np.ndarray  # [N, F, H, W, C]
    published: PlayerState | None = None  # [T, P], if the states were predicted


@dataclasses.dataclass(frozen=True)
class MetricModels:
    """The networks that some measures need. Without a network, its measure is left out."""

    state_model: StateBundle | None = None
    lpips: Perceptual | None = None
    fvd: ClipFeatures | None = None
    detector: PersonDetector | None = None  # Else players are found by their suits, if they have any.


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

    def _players(self, view: int, video: Video) -> Counts:
        """Counts the players in one view of `video`, with the person detector or else by their suits."""
        game_round, slots, segment, recorded, _ = self._example
        game = self._game
        states = self._given(video)
        slot = slots[view]
        detector = self._models.detector
        if video.published is None:
            share = game_round.screen_share(slot, segment)
        else:  # Players belong where the clients say they are, and there the recording has no labels.
            share = raycast.screen_share(game, game_round.mesh, states, slot)
        if detector is None:
            return count_players(
                game, video.pictures[view, 1:], states[1:], teams=self.replay.teams, slot=slot, share=share[1:]
            )
        gate = segment.by_latent_frame(share > 0).any(1).repeat(self._stride, 0)[self._stride - 1 :]
        found = self._detected[view] if video.pictures is recorded else detector(video.pictures[view])
        rule = entities.Criterion(recorded.shape[2:4], _PERSON_CONFIDENCE, min_side=recorded.shape[2] / 16)
        judged = entities.judge(
            game, rule, slot, gate=gate, recorded=(self._states, self._detected[view]), generated=(states, found)
        )
        return take(judged.counts, slice(1, None))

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

    def _cameras(self, feet: np.ndarray) -> np.ndarray:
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

    @functools.cached_property
    def _rows(self) -> tuple[agreement.Comparisons, np.ndarray]:
        """The depth comparisons, and a mask of those that count. As in the paper, all do in a ten-second window."""
        game = self._game
        cameras = self._cameras(self._states.position)
        depth = self._by_latent(self._recorded_reading[1])
        is_round = len(self._states.alive) > 2 * _CLIP_SECONDS * game.fps
        alive = self.replay.players.states.alive[:, self._example.slots].T
        rows = agreement.list_comparisons(
            game, cameras, np.asarray(alive), [alive.shape[1]] * len(alive), depth.shape[2:], is_round=is_round
        )
        return rows, agreement.covisible(rows, agreement.count_cells(game, rows, cameras, depth)) | (not is_round)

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
            if video.pictures is not recorded and models.lpips:
                likeness[2, view, ::_LPIPS_EVERY] = models.lpips(*(x[::_LPIPS_EVERY] for x in pair))
        players = stack(self._players(view, video) for view in range(len(recorded)))
        everyone = mesh is not None and len(recorded) == game.players
        sights = (
            paint.first_sights(game, mesh, self._panels, self._given(video), video.pictures)
            if mesh and everyone
            else (0, 0)
        )
        clips = (clip for view in video.pictures for clip in ten_second_clips(game, view))
        features = np.stack(list(map(models.fvd, clips))) if models.fvd else None
        return scores.SegmentMeasures(
            likeness[0], likeness[1], likeness[2], players, *self._geometry(video), sights, features
        )

    def track(self, published: PlayerState) -> scores.TrackingMeasures:
        """Measures how a closed loop's `published` states [T, P] keep to the recording and the map.

        The round must have a mesh.
        """
        game = self._game
        mesh = self._example.game_round.mesh
        rows = []
        assert mesh is not None
        walls = mesh.floor_plan(published.position[0, self._example.slots[0], 2] + game.eye_height)
        for slot, depth in zip(self._example.slots, self._recorded_reading[1], strict=True):
            states = self._states[1:, slot]
            path = published.position[1:, slot]
            true_depth = raycast.map_depth(game, mesh, np.asarray(states.camera(game)), depth.shape[1:])
            alone = positions.dead_reckoning(game, take(self.replay.players, np.s_[:, slot]))
            truth, *tracks = (x[self._stride - 1 :: self._stride] for x in (states.position, path, alone))
            errors = np.linalg.norm(np.stack(tracks) - truth, axis=-1)
            rows.append((*errors, positions.on_floor(walls, path[:, :2]), scores.depth_accuracy(depth, true_depth)))
        return scores.TrackingMeasures(*map(np.stack, zip(*rows, strict=True)))
