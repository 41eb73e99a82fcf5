"""Infers the config of a published model from the names and shapes of its tensors."""

import dataclasses
import re

import numpy as np

from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.state.cells import SUB_CELLS, CellTable
from wc_jax.models.state.depth_head import DepthConfig
from wc_jax.models.state.spec import StateSpec
from wc_jax.models.state.state_model import StateModelConfig
from wc_jax.weights import torch_names
from wc_jax.weights.torch_names import Renames, Tensors

_HEAD_WIDTH = 128

_EARLIER: Renames = (
    (r"^(model\.)?diffusion_model\.", ""),  # ComfyUI's prefix.
    (r"^action\.", "controls."),
    (r"\.action_adaln\.", ".control_adaln."),
    (r"^obs_signal\.", "observer_signals."),
    (r"^rays\.ray_mlp\.", "ray_embedding.mlp."),
    (r"^visibility_head\.", "visibility_probe."),
)
_DIFFUSERS_TRANSFORMER: Renames = (
    (r"condition_embedder\.(time|text)_embedder\.linear_(\d)", lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}"),
    (r"condition_embedder\.time_proj", "time_projection.1"),
    (r"\.attn1\.", ".self_attn."),
    (r"\.attn2\.", ".cross_attn."),
    (r"\.to_out\.0", ".o"),
    (r"\.to_([qkv])\.", r".\1."),
    (r"\.norm2\.", ".norm3."),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
    (r"^scale_shift_table", "head.modulation"),
    (r"scale_shift_table", "modulation"),
    (r"^proj_out", "head.head"),
)


def _diffusers_vae(blocks: int) -> Renames:
    """Returns the renames from Diffusers' VAE to Wan's, given the encoder's residual `blocks` at each resolution."""
    return (
        (r"(resnets\.\d+)\.norm([12])", lambda m: f"{m[1]}.residual.{3 * int(m[2]) - 3}"),
        (r"(resnets\.\d+)\.conv([12])", lambda m: f"{m[1]}.residual.{4 * int(m[2]) - 2}"),
        (r"conv_shortcut", "shortcut"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"downsampler", f"resnets.{blocks}"),
        (r"upsampler", f"resnets.{blocks + 1}"),
        (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        (r"^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"conv_in", "conv1"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
    )


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """Reads sizes off the tensors that were `found`. `source` names their file in errors."""

    found: Tensors
    source: object

    def of(self, name: str, axis: int = 0) -> int:
        if name not in self.found or len(self.found[name].shape) <= axis:
            problem = "has too few axes" if name in self.found else "is missing"
            raise InputError(f"{self.source}: tensor {name} {problem}; check that the file is the model that you mean")
        return self.found[name].shape[axis]

    def optional(self, module: str, name: str) -> int:
        """Returns the width of a `module` from its tensor `name`, or 0 if the whole module is absent."""
        return self.of(f"{module}.{name}") if any(key.startswith(f"{module}.") for key in self.found) else 0

    def count(self, prefix: str) -> int:
        """Returns the number of modules that are named `prefix`.0, `prefix`.1 and so on."""
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", name) for name in self.found)
        return 1 + max((int(match[1]) for match in numbers if match), default=-1)


def generator(found: Tensors, source: object) -> tuple[Tensors, GeneratorConfig]:
    """Returns a generator's tensors under the authors' current names, and its config.

    `found` may have the authors' current or earlier names, or be the Wan2.2 backbone as Wan or Diffusers names it.
    """
    found = {torch_names.rename(name, _EARLIER + _DIFFUSERS_TRANSFORMER): value for name, value in found.items()}
    size = _Sizes(found, source)
    dim = size.of("patch_embedding.weight")
    layers = size.count("blocks")
    try:
        return found, GeneratorConfig(
            dim=dim,
            heads=max(1, dim // _HEAD_WIDTH),
            ffn_dim=size.of("blocks.0.ffn.0.weight"),
            layers=layers,
            freq_dim=size.of("time_embedding.0.weight", 1),
            text_dim=size.of("text_embedding.0.weight", 1),
            control_hidden=size.optional("controls", "net.1.weight"),
            adaln_rank=size.optional("head.control_adaln", "1.weight"),
            signal_hidden=size.optional("observer_signals", "mlp.0.weight"),
            ray_hidden=size.optional("ray_embedding", "mlp.0.weight"),
            injector_hidden=size.optional("state_injector", "stem.weight"),
        )
    except ValueError as error:
        raise InputError(f"{source}: is no model of the Wan2.2 family ({error}); check the file") from None


def _numbered_in_order(found: Tensors) -> Tensors:
    """Renames the decoder's modules `decoder.0`, `decoder.1` and so on, in the order of the numbers in their names."""
    modules = {name.rpartition(".")[0] for name in found if name.startswith("decoder.")}
    ordered = sorted(modules, key=lambda module: list(map(int, re.findall(r"\d+", module))))
    renamed = {f"{old}.{kind}": f"decoder.{n}.{kind}" for n, old in enumerate(ordered) for kind in ("weight", "bias")}
    return {renamed.get(name, name): value for name, value in found.items()}


def autoencoder(found: Tensors, source: object, size: tuple[int, int]) -> Autoencoder:
    """Returns the autoencoder in `found`, for video frames of `size` pixels.

    It is taew2_2, taew2_2_super, or the Wan2.2 VAE as Wan or Diffusers names it.
    """
    config: WanVae | TinyVae
    if any(value.shape[1:] == (1, 7, 7) for value in found.values()):
        config = TinyVae(size=size, is_super=True)
        found = _numbered_in_order(found)
    elif "decoder.1.weight" in found:
        config = TinyVae(size=size)
        found = dict(found)
        for name, rows in (
            ("decoder.7.conv.weight", 256),
            ("decoder.13.conv.weight", 256),
            ("decoder.19.conv.weight", 128),
        ):
            if name in found:  # Some copies have rows for more frames, and only the last rows are used.
                found[name] = np.asarray(found[name])[-rows:]
    else:
        renames = _diffusers_vae(_Sizes(found, source).count("encoder.down_blocks.0.resnets"))
        found = {torch_names.rename(name, renames): value for name, value in found.items()}
        sizes = _Sizes(found, source)
        dim = sizes.of("encoder.conv1.weight")
        blocks = sizes.count("encoder.downsamples.3.downsamples")
        config = WanVae(size=size, dim=dim, decoder_dim=sizes.of("decoder.head.0.gamma"), blocks=blocks)
    return Autoencoder(config, torch_names.import_tree(found, config.param_shapes(), source, torch_names.AUTOENCODER))


def state_spec(
    state: Tensors, depth: Tensors, source: object, game: Game, latent_shape: tuple[int, int, int]
) -> StateSpec:
    """Returns the spec of the authors' state model and depth head.

    `state` has the state model's tensors, whose constants hold the cell table. `depth` has those of the depth head and
    its read-out.
    """
    size = _Sizes(state, source)
    depth_size = _Sizes(depth, source)
    place = ("cell_origin", "cell_mask", "offset_bound")
    if (size.of("place_head.cell_origin"), size.of("place_head.offset_bound")) != (
        size.of("place_head.cell_mask", 1),
        3,
    ):
        raise InputError(f"{source}: the tensors place_head.{', '.join(place)} disagree; check the file")
    origins, on_map, bound = (np.asarray(state[f"place_head.{name}"]) for name in place)
    cell_size = tuple((2 * bound * SUB_CELLS).tolist())
    cells = np.column_stack([on_map.argmax(0), np.round(origins / cell_size)]).astype(int)
    model = StateModelConfig(
        window=size.of("trunk.pos", 1),
        encoder_channels=tuple(size.of(f"encoder.blocks.{index}.0.weight") for index in range(5)),
        dim=size.of("trunk.pos", 2),
        layers=size.count("trunk.transformer.layers"),
        action_dim=size.of("action_encoder.pos", 2),
        action_layers=size.count("action_encoder.transformer.layers"),
        grid_channels=(size.of("place_head.grid_conv.0.weight"), size.of("place_head.grid_conv.3.weight")),
        body=(size.of("place_head.body.0.weight"), size.of("place_head.body.2.weight")),
        embeddings=tuple(size.of(f"place_head.{x}_embedding.weight", 1) for x in ("map", "cell", "sub_cell")),  # type: ignore[arg-type]
        stage_hidden=size.of("place_head.offset_regressor.0.weight"),
    )
    head = DepthConfig(
        width=depth_size.of("inp.weight"),
        blocks=depth_size.count("blocks"),
        half_blocks=depth_size.count("dblocks"),
        channels=depth_size.of("out.weight"),
        readout_width=depth_size.of("net.0.weight"),
    )
    table = CellTable(cell_size, tuple(map(tuple, cells.tolist())))
    return StateSpec(model, head, game=game, latent_shape=latent_shape, cells=table)
