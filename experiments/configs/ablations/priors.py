"""The control of the priors' ablations: a short stage 2 from scratch. Only the small presets have priors."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../stage2", "tiny" if preset == "tiny" else "doom")
    config.update(init="", steps=50 if preset == "tiny" else 600, batch_size=4, sample_every=0, validate_every=0)
    config.ema.decay = 0.0
    config.scoring.control = "priors"
    return config
