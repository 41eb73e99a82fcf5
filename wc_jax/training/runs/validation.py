"""Scores stage 4's rollouts against the held-out recordings, as the autoencoder shows them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, UInt8

from wc_jax.evaluation import detector, patch_features, pictures
from wc_jax.evaluation.scores import f1_terms
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.mesh import BATCH, per_device
from wc_jax.parallel.pod import Pod
from wc_jax.training.feeding.batches import Batches, Metrics
from wc_jax.training.runs.samples import Generate, Viewer
from wc_jax.world.frames import PlayerInfo, Window, take
from wc_jax.world.players import PlayerState

STILL_SECONDS = 10
"""For how long the players stand still, in the rollouts that show drift."""

_REGIONS = 6, 8  # The parts of a picture whose colours must not drift.


class _Sightings(NamedTuple):
    """What it takes to count the players in the last frame of each of J blocks."""

    frames: UInt8[np.ndarray, "B 2 J height width 3"]  # Generated and recorded.
    info: PlayerInfo
    states: PlayerState
    visible: np.ndarray


class _Comparison(NamedTuple):
    features: Float[np.ndarray, "B 2 J places width"]
    errors: Float[np.ndarray, "B T-1"]
    sightings: _Sightings | None  # Only if the players wear suits.


def _drift(videos: jax.Array) -> jax.Array:
    """Returns how far the colours of each video's last frame are from those of its first, in levels out of 255."""
    change = videos[:, -1].astype(jnp.float32) - videos[:, 0]
    return jnp.abs(jax.image.resize(change, (len(change), *_REGIONS, 3), "linear")).mean((1, 2, 3))


class Validation:
    """Scores so many held-out `batches` of the `viewer`, and one batch in which all players stand `still`."""

    def __init__(self, spec: ModelSpec, pod: Pod, viewer: Viewer, *, batches: int, still: Batches) -> None:
        def compare_videos(generated: jax.Array, recorded: jax.Array, batch: Window, dictionaries: list) -> _Comparison:
            errors = jnp.square((generated.astype(jnp.float32) - recorded) / 255)[:, 1:].mean((2, 3, 4))
            step = spec.clock.block_frames
            frames = jnp.stack([generated[:, step::step], recorded[:, step::step]], 1)
            ends = take(batch.frames, np.s_[:, spec.block :: spec.block])
            sightings = _Sightings(frames, batch.info, ends.players.states, ends.visible)  # type: ignore[arg-type]
            has_suits = any(team.suit for team in spec.game.teams)
            features = per_device(patch_features.features, BATCH, (P(), BATCH))(dictionaries, frames)
            return _Comparison(features, errors, sightings if has_suits else None)  # type: ignore[arg-type]

        self._game = spec.game
        self._block_frames = spec.clock.block_frames
        self._pod = pod
        self._viewer = viewer
        self._batches = batches
        self._still = still
        self._compare = pod.jit(compare_videos)
        self._drift = pod.jit(_drift)

    @functools.cached_property
    def _dictionaries(self) -> list[patch_features.Dictionary]:
        videos = (video for number in range(self._batches) for video in self._viewer.first_few(number=number))
        return self._pod.place(patch_features.fit(np.concatenate([x[:: self._block_frames] for x in videos])), P())

    def _compared(self, generate: Generate, number: int) -> _Comparison:
        batch = self._viewer.held_out[number]
        videos = self._viewer.decode(generate(batch, number), batch.frames.latents)
        return self._pod.fetch(self._compare(*videos, batch, self._dictionaries))

    def _f1_terms(self, view: _Sightings) -> tuple[int, int]:
        """Counts the players of one window. Those are scored whom the recording shows clearly enough to be found."""
        teams = np.asarray(view.info.teams)
        generated, recorded = (
            detector.count_players(
                self._game, x, view.states, teams=teams, slot=int(view.info.slot), share=view.visible
            )
            for x in view.frames
        )
        return f1_terms(generated._replace(scored=recorded.rendered, rendered=generated.rendered & recorded.rendered))

    def likeness(self, generate: Generate) -> Metrics:
        """Returns the scores of rollouts with the recorded controls. `val_f1` needs players in suits."""
        batches = [self._compared(generate, number) for number in range(self._batches)]
        found = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        generated, recorded = (x.reshape(-1, x.shape[-1]) for x in found.features.swapaxes(0, 1))
        scores: Metrics = {
            "val_frechet": pictures.frechet(recorded, generated),
            "val_paired": pictures.paired_distance(recorded, generated),
            "val_psnr": pictures.psnr(found.errors).mean(),
        }
        if found.sightings:
            right, counted = np.sum([self._f1_terms(take(found.sightings, n)) for n in range(len(found.errors))], 0)
            scores |= {"val_f1": right / counted} if counted else {}
        return scores

    def scores(self, generate: Generate) -> Metrics:
        """Returns the `likeness`, and as `val_drift` how far the colours of a still view have moved at its end."""
        (videos,) = self._viewer.decode(generate(self._still[0], 0))
        return {"val_drift": self._pod.fetch(self._drift(videos)).mean()} | self.likeness(generate)
