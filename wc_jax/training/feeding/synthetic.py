"""A training set of noise, with the shapes of a real one. It serves to measure a pod, and to rehearse a run."""

import dataclasses
from pathlib import Path

import grain
import jax
import numpy as np

from wc_jax.data import made_up
from wc_jax.data.clips import CLIP_FRAMES, DEPTH_SCALE, Clip, MemoryChoices, MemorySearch
from wc_jax.data.dataset import HELD_OUT, TRAIN, Manifest, Split, TrainingSet
from wc_jax.data.index import Index
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.training.config import SYNTHETIC
from wc_jax.world.frames import take


@dataclasses.dataclass(frozen=True)
class SyntheticSet(TrainingSet):
    """A training set that repeats a single made-up clip, and which the loader reads like any other."""

    @classmethod
    def of(cls, game: Game, autoencoder: Autoencoder, search: MemorySearch) -> "SyntheticSet":
        """Returns a set with the shapes of that game, autoencoder and memory search."""
        parts = dict.fromkeys((TRAIN, HELD_OUT), (SYNTHETIC,))
        manifest = Manifest(game, autoencoder.config, SYNTHETIC, SYNTHETIC, search, True, dict(parts), {})
        return cls(Path(SYNTHETIC), manifest, autoencoder)

    def _open(self, split: str) -> Split:
        game = self.manifest.game
        autoencoder = self.autoencoder.config
        clock = self.manifest.clock
        rows, columns, _ = autoencoder.latent_shape
        window = take(
            jax.device_get(made_up.windows(game, clock, autoencoder.latent_shape, size=1, frames=CLIP_FRAMES)), 0
        )
        frames = window.frames.replace(players=window.frames.players.without_path())
        targets = 2, (CLIP_FRAMES - 1) // clock.block
        tokens = rows // self.manifest.memory.patch, columns // self.manifest.memory.patch
        clip = Clip(
            window.info,
            frames,
            pairs=np.int32(1),
            stills=frames.latents if autoencoder.local else None,
            depth=np.full(
                (CLIP_FRAMES, clock.video_per_latent, DEPTH_SCALE * rows, DEPTH_SCALE * columns), game.far / 2
            ),
            choices=MemoryChoices(
                np.zeros(targets, int), np.ones(targets, int), np.ones((*targets, clock.block, *tokens), bool)
            ),
        )
        return Split(grain.MapDataset.source([clip] * game.players), Index.join([Index.of(clip)] * game.players))
