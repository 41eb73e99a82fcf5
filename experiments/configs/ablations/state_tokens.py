"""Without camera alignment: tokens in world coordinates replace the field."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "control", preset)
    generator = config.model.generator
    generator.injector_hidden, generator.state_hidden = 0, min(generator.dim, 1024)
    config.optimizer.module_lrs.state_tokens = 1e-4 * (preset == "paper")
    return config
