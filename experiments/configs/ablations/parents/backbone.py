"""The first part of the paper's stage 1, on short windows. With the small presets, it is all of stage 1."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../../stage1", preset)
    if preset == "paper":
        config.init = "hf://Wan-AI/Wan2.2-TI2V-5B-Diffusers"
    return config
