"""The choice of extensions from a generator's config."""

from wc_jax.models.extensions.bodies import BodyFeatures
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.field_channels import CoarseField, ExtraChannels
from wc_jax.models.extensions.gaussian_head import GaussianHead
from wc_jax.models.extensions.hook import NO_HOOK, Chain, Hook
from wc_jax.models.extensions.joint_views import JointViews
from wc_jax.models.extensions.priors import Priors
from wc_jax.models.extensions.ray_features import RayFeatures
from wc_jax.models.extensions.state_tokens import StateTokens


def hook_for(config: GeneratorConfig) -> Hook:
    """Returns the extensions that `config` turns on, or `NO_HOOK` for the paper's generator."""
    hooks: list[Hook] = []
    if config.ray_hidden and (config.ray_features or config.ray_details):
        hooks.append(RayFeatures(config))
    if config.gaussian_head:
        hooks.append(GaussianHead())
    if config.map_cells:
        hooks.append(Priors(config))
    if config.body_hidden:
        hooks.append(BodyFeatures(config))
    if config.field_channels:
        hooks.append(ExtraChannels(config.field_channels))
    if config.field_downsample > 1:
        hooks.append(CoarseField(config.field_downsample))
    if config.state_hidden:
        hooks.append(StateTokens(config))
    if config.views > 1:
        hooks.append(JointViews(config))
    return Chain(tuple(hooks)) if hooks else NO_HOOK
