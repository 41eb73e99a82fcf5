"""What a run assumes in place of data that it is not given: in a plan, in a rehearsal and on synthetic data."""

import numpy as np

from wc_jax.game import COUNTER_STRIKE, DEATHMATCH, DOOM, Game
from wc_jax.models.autoencoders.autoencoder import AutoencoderConfig
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.config import DiTConfig
from wc_jax.models.presets import DOOM_AUTOENCODER, MINI_AUTOENCODER, MINI_GPU_AUTOENCODER
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import StageConfig

GAMES: dict[str, tuple[Game, AutoencoderConfig]] = {
    "counter-strike": (COUNTER_STRIKE, WanVae()),
    "doom": (DOOM, DOOM_AUTOENCODER),
    "deathmatch": (DEATHMATCH, MINI_AUTOENCODER),
    "deathmatch-320": (DEATHMATCH, MINI_GPU_AUTOENCODER),
}
"""The values of `config.synthetic_game`, each with its usual autoencoder."""

PROMPT_ROWS = 10  # The rows of the released prompt that are not padding.


def prompt(sizes: DiTConfig) -> np.ndarray | None:
    """Returns a made-up prompt of the released one's length, or None for a model that takes none."""
    if not sizes.text_dim:
        return None
    rows = np.zeros((1, sizes.text_len, sizes.text_dim), np.float32)
    rows[:, :PROMPT_ROWS] = 1
    return rows


def assumed_spec(config: StageConfig) -> ModelSpec:
    """Returns the spec of the model that `config` would train on the data of its `synthetic_game`."""
    game, autoencoder = GAMES[config.synthetic_game]
    return config.spec(game, autoencoder)
