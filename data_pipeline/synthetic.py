"""A training set of noise, with the shapes of a real one. It serves to measure a pod, and to rehearse a run."""

import dataclasses
from pathlib import Path

import grain
import jax
import numpy as np

from data_pipeline.clips import CLIP_FRAMES, DEPTH_SCALE, Clip
from data_pipeline.dataset import HELD_OUT, TRAIN, Manifest, Split, TrainingSet
from data_pipeline.index import Index
from data_pipeline.memory import Choices, Search
from wc_jax.bench import workload
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.training.config import SYNTHETIC
from wc_jax.world.frames import take


@dataclasses.dataclass(frozen=True)
class SyntheticSet(TrainingSet):
    """Every clip is the same one, and the loader treats it like any other."""

    @classmethod
    def of(cls, game: Game, autoencoder: Autoencoder, search: Search) -> "SyntheticSet":
        parts = dict.fromkeys((TRAIN, HELD_OUT), (SYNTHETIC,))
        manifest = Manifest(game, autoencoder.config, SYNTHETIC, SYNTHETIC, search, True, dict(parts), {})
        return cls(Path(SYNTHETIC), manifest, autoencoder)

    def split(self, split: str) -> Split:
        game, codec = self.manifest.game, self.autoencoder.config
        rows, columns, _ = codec.latent_shape
        window = take(jax.device_get(workload.windows(game, codec.latent_shape, 1, CLIP_FRAMES)), 0)
        frames = window.frames.replace(players=window.frames.players.replace(path=None))
        targets = 2, CLIP_FRAMES // BLOCK
        tokens = rows // self.manifest.memory.patch, columns // self.manifest.memory.patch
        clip = Clip(
            window.seat,
            frames,
            pairs=np.int32(1),
            stills=frames.latents if codec.local else None,
            depth=np.full((CLIP_FRAMES, VIDEO_PER_LATENT, DEPTH_SCALE * rows, DEPTH_SCALE * columns), game.far / 2),
            choices=Choices(np.zeros(targets, int), np.ones(targets, int), np.ones((*targets, BLOCK, *tokens), bool)),
        )
        return Split(grain.MapDataset.source([clip] * game.players), Index.join([Index.of(clip)] * game.players))
