"""The choice of extensions from a generator's config."""

from wc_jax.models.extensions import frozen
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.field_channels import CoarseField, ExtraChannels
from wc_jax.models.extensions.fourier_rays import FourierRays
from wc_jax.models.extensions.gaussian_head import GaussianHead
from wc_jax.models.extensions.hook import NO_HOOK, Chain, Hook
from wc_jax.models.extensions.joint_views import JointViews
from wc_jax.models.extensions.priors import Priors
from wc_jax.models.extensions.state_tokens import StateTokens


def hook_for(config: GeneratorConfig) -> Hook:
    """Returns the extensions that `config` turns on, or `NO_HOOK` for the paper's generator. Their order matters."""
    extensions: list[tuple[object, Hook]] = [
        (config.ray_hidden and config.ray_details, frozen.DetailedRays()),
        (config.ray_features, FourierRays(config.ray_features, config.ray_feature_std)),
        (config.ray_plan, frozen.RayPlan(config.ray_plan)),
        (config.gaussian_head, GaussianHead()),
        (config.prior_grain, frozen.Grain()),
        (config.map_cells, Priors(config)),
        (config.body_hidden, frozen.BodyFeatures(config)),
        (config.field_channels, ExtraChannels(config.field_channels)),
        (config.field_downsample > 1, CoarseField(config.field_downsample)),
        (config.state_hidden, StateTokens(config)),
        (config.views > 1, JointViews(config)),
    ]
    hooks = tuple(hook for is_on, hook in extensions if is_on)
    return Chain(hooks) if hooks else NO_HOOK
