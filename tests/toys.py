"""What lets a toy denoiser, which has no conditions, roll out by the real rule."""

from wc_jax.models.inputs import ConditioningConfig
from wc_jax.models.spec import ModelConfig, SamplingConfig
from wc_jax.world.frames import Frames, Window


def only_latents(latents):
    return Window(None, Frames(latents, None, None, None, None))


def toy_model(schedule, level):
    sampling = SamplingConfig(context_level=level, recent=4, opening_blocks=0)
    return ModelConfig(conditioning=ConditioningConfig(history_in_training=True), schedule=schedule, sampling=sampling)


def unconditioned(denoiser):
    """Turns a class that takes weights into a model as `Distillation` takes it."""
    return lambda params: lambda *_, anchor: denoiser(params)
