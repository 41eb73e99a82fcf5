"""Fitting the small patch autoencoder to a game's recordings."""

import numpy as np
from tqdm import tqdm

from wc_jax.data.recordings import Recordings
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.patches import PatchAutoencoder
from wc_jax.training import autoencoder

_ROUNDS = 16  # The most rounds that are sampled.
_CLIPS = 6000  # The most clips that are sampled, of two latent frames each.


def fit_autoencoder(recordings: Recordings, config: PatchAutoencoder, steps: int) -> Autoencoder:
    """Returns an autoencoder that is fitted to short clips from evenly spaced training rounds.

    Each clip comes with masks of the visible players' boxes, so that the fit can give them more weight.
    """
    ids = recordings.split(held_out=False)
    ids = ids[:: -(-len(ids) // _ROUNDS)]
    rng = np.random.default_rng(0)
    videos = []
    masks = []
    rows, columns = np.indices(config.size) + 0.5
    for game_round in map(recordings.round, tqdm(ids, "Sampling frames", unit="round")):
        for slot in game_round.views:
            length = game_round.latent_frames(slot) - 1  # A video may end a little before its table.
            segment = game_round.segment(0, length, gap=None)
            starts = rng.permutation(length - 1)[: _CLIPS // (len(ids) * len(game_round.views))]
            frames = VIDEO_PER_LATENT * starts[:, None] + np.arange(VIDEO_PER_LATENT + 1)
            videos.append(game_round.video(slot, config.size, video_frames(length))[frames])
            boxes = body_boxes(game_round.game, segment.states, slot, config.size)[frames[:, 1:], ..., None, None]
            left, top, right, bottom = np.moveaxis(boxes, 3, 0)
            inside = (left < columns) & (columns < right) & (top < rows) & (rows < bottom)
            masks.append((inside & game_round.visible(slot, segment)[frames[:, 1:], :, None, None]).any(2))
    return autoencoder.fit(config, np.concatenate(videos), np.concatenate(masks), steps)
