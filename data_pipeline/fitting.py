"""Fitting a small autoencoder to recordings."""

import numpy as np
from tqdm import tqdm

from data_pipeline.recordings import Recordings
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.models.codecs.patches import PatchCodec
from wc_jax.training import autoencoder

_ROUNDS, _CLIPS = 16, 6000


def fit_autoencoder(recordings: Recordings, config: PatchCodec, steps: int) -> Autoencoder:
    """Fits to an even sample of the training rounds."""
    ids = recordings.split(held_out=False)
    ids = ids[:: -(-len(ids) // _ROUNDS)]
    rng, videos, masks = np.random.default_rng(0), [], []
    rows, columns = np.indices(config.size) + 0.5
    for played in map(recordings.round, tqdm(ids, "Sampling frames", unit="round")):
        for slot in played.views:
            length = played.latent_frames(slot) - 1  # A video may end a little before its table.
            stretch = played.stretch(0, length, gap=None)
            starts = rng.permutation(length - 1)[: _CLIPS // (len(ids) * len(played.views))]
            frames = VIDEO_PER_LATENT * starts[:, None] + np.arange(VIDEO_PER_LATENT + 1)
            videos.append(played.video(slot, config.size, video_frames(length))[frames])
            boxes = body_boxes(played.game, stretch.states, slot, config.size)[frames[:, 1:], ..., None, None]
            left, top, right, bottom = np.moveaxis(boxes, 3, 0)
            inside = (left < columns) & (columns < right) & (top < rows) & (rows < bottom)
            masks.append((inside & played.visible(slot, stretch)[frames[:, 1:], :, None, None]).any(2))
    return autoencoder.fit(config, np.concatenate(videos), np.concatenate(masks), steps)
