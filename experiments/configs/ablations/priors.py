"""The control of the priors' ablations: a short stage 2 from scratch."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "doom") -> ConfigDict:
    if preset not in ("doom", "tiny"):
        raise ValueError(f"--preset: {preset} has no priors, which only doom and tiny have")
    config = config_files.load(__file__, "../stage2", preset)
    config.update(init="", steps=50 if preset == "tiny" else 600, batch_size=4, sample_every=0, validate_every=0)
    config.ema.decay = 0.0
    config.scoring.control = "priors"
    return config
