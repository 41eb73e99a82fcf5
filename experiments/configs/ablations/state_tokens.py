"""Without camera alignment: tokens in world coordinates replace the field."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    generator = config.model.generator
    generator.injector_hidden = 0
    generator.state_hidden = min(generator.dim, 1024)
    config.optimizer.module_lrs.state_tokens = 1e-4 if preset == "paper" else 0.0
    return config
