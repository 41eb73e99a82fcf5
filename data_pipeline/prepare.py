"""From recordings to a training set. Running it again goes on from the last finished part."""

import collections
import contextlib
import dataclasses
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline import clips, dataset, layout, raycast
from data_pipeline.memory import Search
from data_pipeline.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.evaluation.detector import body_boxes
from wc_jax.files import claim, write_json
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.training import autoencoder as fitting
from wc_jax.weights import bundle

_MATCHES_IN_PART = 8
_FIT_ROUNDS, _FIT_CLIPS = 16, 6000


def _fit_autoencoder(recordings: Recordings, config: AutoencoderConfig, steps: int) -> Autoencoder:
    """Fits to an even sample of the training rounds."""
    ids = recordings.split(held_out=False)
    ids = ids[:: -(-len(ids) // _FIT_ROUNDS)]
    rng, videos, masks = np.random.default_rng(0), [], []
    rows, columns = np.indices(config.size) + 0.5
    for played in map(recordings.round, tqdm(ids, "Sampling frames", unit="round")):
        for slot in played.ticks:
            length = played.latent_frames(slot)
            stretch = played.stretch(0, length)
            starts = rng.permutation(length - 1)[: _FIT_CLIPS // (len(ids) * len(played.ticks))]
            frames = VIDEO_PER_LATENT * starts[:, None] + np.arange(VIDEO_PER_LATENT + 1)
            videos.append(played.video(slot, config.size, video_frames(length))[frames])
            boxes = body_boxes(played.game, stretch.states, slot, config.size)[frames[:, 1:], ..., None, None]
            left, top, right, bottom = np.moveaxis(boxes, 3, 0)
            inside = (left < columns) & (columns < right) & (top < rows) & (rows < bottom)
            masks.append((inside & played.visible(slot, stretch)[frames[:, 1:], :, None, None]).any(2))
    return fitting.fit(config, np.concatenate(videos), np.concatenate(masks), steps)


def _parts(recordings: Recordings) -> Iterator[tuple[str, str, list[layout.RoundId]]]:
    """Each part's split, folder name and rounds."""
    for split in (dataset.TRAIN, dataset.HELD_OUT):
        ids = recordings.split(held_out=split == dataset.HELD_OUT)
        matches = [list(rounds) for _, rounds in itertools.groupby(ids, lambda round_id: round_id.match)]
        for part, first in enumerate(range(0, len(matches), _MATCHES_IN_PART)):
            yield split, f"{split}-{part:05d}", list(itertools.chain(*matches[first : first + _MATCHES_IN_PART]))


def prepare(
    recordings: Recordings, out: Path, search: Search, autoencoder: Autoencoder | None, fit_steps: int = 0
) -> collections.Counter[str]:
    """Writes the set with `autoencoder`, or with a new one if that is None. Returns what was skipped, by reason."""
    if not recordings.split(held_out=False):
        raise InputError(f"{recordings.root}: all its matches are held out (1, 9, 17, ...); record at least two")
    meshes = {
        name: raycast.read_mesh(layout.mesh_path(recordings.root, name)) for name in {i.map for i in recordings.ids}
    }
    digest = recordings.digest()
    job = {
        "recordings": digest,
        "game": dataclasses.asdict(recordings.game),
        "memory": dataclasses.asdict(search),
        "autoencoder": autoencoder.fingerprint if autoencoder else f"fitted in {fit_steps} steps",
    }
    skipped: collections.Counter[str] = collections.Counter()
    with claim(out, "prepare.json", job):
        config = autoencoder.config if autoencoder else AutoencoderConfig()
        if not (out / bundle.AUTOENCODER).exists():
            bundle.save_autoencoder(out, autoencoder or _fit_autoencoder(recordings, config, fit_steps))
        saved = bundle.load_autoencoder(out, config)

        def encode(ids: list[layout.RoundId], progress: tqdm) -> Iterator[list[clips.Clip]]:
            for round_id in ids:
                yield clips.round_clips(recordings.round(round_id), saved, meshes[round_id.map], search, skipped)
                progress.update()

        parts: dict[str, tuple[str, ...]] = {dataset.TRAIN: (), dataset.HELD_OUT: ()}
        with tqdm(desc="Preparing", total=len(recordings.ids), unit="round") as progress:
            for split, name, ids in _parts(recordings):
                if (out / name).exists():
                    progress.update(len(ids))
                else:
                    with contextlib.redirect_stdout(io.StringIO()):  # TFDS reports on a download that never happens.
                        dataset.write_part(out / name, encode(ids, progress), len(ids))
                parts[split] += (name,) * (out / name).exists()
        if not parts[dataset.TRAIN]:
            raise InputError(
                f"{recordings.root}: gives no clip to train on ({', '.join(skipped)}); record longer rounds"
            )
        manifest = dataset.Manifest(recordings.game, config, saved.fingerprint, digest, search, parts)
        write_json(out / dataset.MANIFEST, {"format": dataset.FORMAT, **dataclasses.asdict(manifest)})
    return skipped
