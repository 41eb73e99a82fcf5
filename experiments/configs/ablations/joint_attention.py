"""A baseline after Solaris: two views attend to each other, and get state tokens. A pair counts as two windows."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "state_tokens", preset)
    config.model.generator.views = 2
    if preset == "paper":
        config.steps = 25_000  # Table 1 has 1.6M windows, as stage 2 does.
    return config
