"""Fitting the small patch autoencoder to a game's recordings, and its decoder to a generator."""

import math
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from wc_jax.api.model import WorldModel
from wc_jax.data.recordings import Recordings
from wc_jax.data.rounds import Round, Segment
from wc_jax.errors import InputError
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.patches import PatchAutoencoder
from wc_jax.system import video
from wc_jax.training.fitting import autoencoder

_PATCHES = 48  # The small generator's tokens in a frame.
_PATCH_SIDES = (8, 12, 16, 20)
_ROUNDS = 16  # The most rounds that are sampled.
_CLIPS = 6000  # The most clips that are sampled, of two latent frames each.
_GENERATED_SECONDS = 5
_FAITHFUL_SHARE = 0.95  # The share of generated patches, nearest to the recorded ones, that the decoder trains on.


def suited_config(
    recordings: Recordings, size: tuple[int, int] | None, video_per_latent: int, channels: int
) -> PatchAutoencoder:
    """Returns an autoencoder with about 48 patches in a frame of `size`, which by default has the videos' shape."""
    if size is None:
        game_round = recordings.round(recordings.ids[0])
        height, width = video.describe(game_round.file(next(iter(game_round.views)), "video.mp4")).size
        rows = max(round(math.sqrt(_PATCHES * height / width)), 1)
        patch = max((side for side in _PATCH_SIDES if side * rows <= height), default=min(_PATCH_SIDES))
        size = patch * rows, patch * max(round(rows * width / height), 1)
    sides = [side for side in _PATCH_SIDES if not (size[0] % side or size[1] % side)]
    if not sides:
        raise InputError(f"--size: {size} cannot be cut into patches; use multiples of one of {_PATCH_SIDES}")
    patch = min(sides, key=lambda side: abs(math.log(math.prod(size) / side**2 / _PATCHES)))
    return PatchAutoencoder(size=size, video_per_latent=video_per_latent, patch=patch, channels=channels)


def _training_rounds(recordings: Recordings, count: int, task: str) -> tuple[int, Iterator[Round]]:
    """Returns up to `count` evenly spaced training rounds, with a progress bar, after their number."""
    ids = recordings.split(held_out=False)
    ids = ids[:: -(-len(ids) // count)]
    return len(ids), map(recordings.round, tqdm(ids, task, unit="round"))


def _player_masks(
    game_round: Round, slot: int, segment: Segment, frames: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Returns which pixels [N, V, height, width] of the segment's `frames` [N, V] are in a visible player's box."""
    rows, columns = np.ogrid[0.5 : size[0], 0.5 : size[1]]
    boxes = body_boxes(game_round.game, segment.states, slot, size)[frames, ..., None, None]
    left, top, right, bottom = np.moveaxis(boxes, 3, 0)
    visible = game_round.visible(slot, segment)[frames, :, None, None]
    return ((visible & (left < columns) & (columns < right)) & ((top < rows) & (rows < bottom))).any(2)


def fit_autoencoder(recordings: Recordings, config: PatchAutoencoder, steps: int, latent_std: float = 1) -> Autoencoder:
    """Returns an autoencoder that is fitted to short clips of living players, from evenly spaced training rounds.

    Each clip comes with masks of the visible players' boxes, so that the fit can give them more weight.
    """
    count, rounds = _training_rounds(recordings, _ROUNDS, "Sampling frames")
    clock = Clock(recordings.game.fps, config.video_per_latent, block=1)
    rng = np.random.default_rng(0)
    videos = []
    masks = []
    for game_round in rounds:
        for slot in game_round.views:
            length = game_round.latent_frames(slot, clock) - 1  # A video may end a little before its table.
            segment = game_round.segment(0, length, clock, gap=None)
            starts = np.concatenate([np.arange(life.start, life.stop - 1) for life in game_round.lives(slot, clock)])
            starts = rng.permutation(starts[starts < length - 1])[: _CLIPS // (count * len(game_round.views))]
            frames = clock.video_per_latent * starts[:, None] + np.arange(clock.video_per_latent + 1)
            videos.append(game_round.video(slot, config.size, clock.video_frames(length))[frames])
            masks.append(_player_masks(game_round, slot, segment, frames[:, 1:], config.size))
    return autoencoder.scaled(autoencoder.fit(config, np.concatenate(videos), np.concatenate(masks), steps), latent_std)


def _generated_examples(model: WorldModel, game_round: Round, seed: int) -> Iterator[autoencoder.Examples]:
    """Yields each view's examples from the start of a round, which clients generate with the recorded states.

    Where the generator drew something else than was recorded, such as another paint, the recorded latents stand in. The
    decoder would otherwise learn to hedge.
    """
    clock = model.clock
    slots = list(game_round.views)
    wanted = 1 + clock.block * clock.blocks(_GENERATED_SECONDS)
    length = min(wanted, *(game_round.latent_frames(slot, clock) - clock.block for slot in slots))
    segment = game_round.segment(0, length, clock, gap=None)
    videos = [game_round.video(slot, model.frame_size, clock.video_frames(length)) for slot in slots]
    recorded = np.stack([model.autoencoder.encode(view) for view in videos])
    replay = game_round.replay(slots, segment, recorded[:, :1])
    steps = model.replay(replay, seed=seed, states="recorded", scene="off").play_back()
    generated = np.concatenate([step.latents for step in steps], 1)
    error = np.square(generated - recorded).mean(-1, keepdims=True)
    latents = np.where(error < np.quantile(error, _FAITHFUL_SHARE), generated, recorded)
    frames = np.arange(1, clock.video_frames(length)).reshape(length - 1, -1)
    for slot, view, own in zip(slots, videos, latents, strict=True):
        masks = _player_masks(game_round, slot, segment, frames, model.frame_size)
        yield autoencoder.Examples(np.stack([own[:-1], own[1:]], 1), view[frames], masks)


def fit_decoder(model: WorldModel, recordings: Recordings, *, steps: int, rounds: int) -> Autoencoder:
    """Returns the model's autoencoder, with its decoder trained further on latents that the model generates."""
    if not isinstance(model.autoencoder.config, PatchAutoencoder):
        raise InputError(f"{model.name}: has a pretrained decoder; name a model whose autoencoder was fitted")
    _, chosen = _training_rounds(recordings, rounds, "Generating")
    views = [view for seed, game_round in enumerate(chosen) for view in _generated_examples(model, game_round, seed)]
    examples = autoencoder.Examples(*map(np.concatenate, zip(*views, strict=True)))
    return autoencoder.train_refiner(model.autoencoder, examples, steps)
