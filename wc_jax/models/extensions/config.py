"""The generator's whole config: the paper's sizes, and the settings that turn extensions on."""

import dataclasses

from wc_jax.models.config import DiTConfig
from wc_jax.models.extensions.field_channels import EXTRA_CHANNELS


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneratorConfig(DiTConfig):
    """The DiT's config and the settings of the extensions, which are all off by default."""

    # gaussian_head.py
    gaussian_head: bool = False  # Predicts a mean and a spread of each clean latent value, instead of its flow.

    # priors.py
    map_cells: int = 0  # Cells along a side of each map's floor plan. With 0 there is no image of features.
    image_cells: int = 10  # Pixels of that image along a side of a token.
    image_channels: int = 5
    recall_hidden: int = 0  # The width of an MLP with which it reads what earlier frames showed at the same place.
    recall_in_order: bool = False  # Whether frame 0 and the memory then overrule the recent frames.
    body_image: bool = False  # Whether the players are drawn in it.
    body_poses: bool = False  # Whether they also fire, fall and lie dead there.
    prior_skip: bool = False  # Whether the DiT denoises around the image's guess of the latents.
    spread_hidden: int = 0  # The width of an MLP that says how sure each token's guess is. Without it, all are alike.

    # fourier_rays.py
    ray_features: int = 0  # Fourier features of the Plücker coordinates.
    ray_feature_std: float = 3.0

    # field_channels.py
    field_channels: tuple[str, ...] = ()  # Names from `EXTRA_CHANNELS`, which follow the paper's 23.
    field_downsample: int = 1  # The field is max-pooled over this many tokens a side.

    # state_tokens.py
    state_hidden: int = 0  # The tokens' width. They are read after layer `injector_block`.

    # joint_views.py
    views: int = 1  # Views that are generated jointly. A batch has all first views, then all second ones, and so on.
    side_by_side: bool = False  # The views form one wide frame, instead of having an embedding each.

    # frozen.py, which only stored bundles need
    ray_details: bool = False
    ray_plan: int = 0
    body_hidden: int = 0
    prior_grain: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.views, self.field_downsample) < 1:
            raise ValueError("views and field_downsample must be positive")
        if self.state_hidden % self.head_dim:
            raise ValueError(f"state_hidden must be a multiple of a head's width, {self.head_dim}")
        if self.map_cells % 8 or min(self.image_cells, self.image_channels) < 1:
            raise ValueError("map_cells must be a multiple of 8, and image_cells and image_channels must be positive")
        if (self.recall_hidden or self.body_image or self.prior_skip) and not self.map_cells:
            raise ValueError("recall_hidden, body_image and prior_skip need map_cells")
        if (self.spread_hidden or self.prior_grain) and not self.prior_skip:
            raise ValueError("spread_hidden and prior_grain need prior_skip")
        if self.gaussian_head and self.prior_skip:
            raise ValueError("gaussian_head and prior_skip do the same job, so set only one of them")
        if self.ray_plan and not (self.ray_plan > 1 and self.ray_details):
            raise ValueError("ray_plan must be 0, or else at least 2 and go with ray_details")
        if unknown := [name for name in self.field_channels if name not in EXTRA_CHANNELS]:
            raise ValueError(
                f"field_channels has {unknown[0]!r}, but EXTRA_CHANNELS in wc_jax/models/extensions/field_channels.py "
                f"lists only {', '.join(EXTRA_CHANNELS)}"
            )
        if self.field_channels and not self.injector_hidden:
            raise ValueError("field_channels needs the field, so injector_hidden must not be 0")
        if self.state_hidden or self.body_hidden:
            self.require_injector_block()
