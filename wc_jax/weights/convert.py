"""Converts published weights to a bundle, and a bundle to the authors' files, for `wc-jax convert`."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models import presets
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.extensions.hook import NO_HOOK
from wc_jax.models.extensions.select import hook_for
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.system.files import Record, atomic_folder, differences, read_json
from wc_jax.system.paths import local_path
from wc_jax.weights import bundle, hub, infer_config, release, state_bundle, tensors, torch_names
from wc_jax.weights.bundle import Bundle
from wc_jax.weights.hub import File
from wc_jax.weights.state_bundle import StateBundle

_PROMPT_TENSOR = "prompt_embeds"
_STATE_FILES = {
    "state_model.safetensors": "StateModel",
    "depth_head.safetensors": "DepthLat",
    "depth_readout.safetensors": "Readout",
}
_VAES = "vae/diffusion_pytorch_model.safetensors", "Wan2.2_VAE.pth", "Wan2.2-TI2V-5B/Wan2.2_VAE.pth"
_GENERATORS = {
    "4": r".*4step.*",
    "3": r".*stage[_-]?3.*",
    "2s": r".*stage[_-]?2s.*",
    "2": r".*stage[_-]?2(?!s).*",
    "1": r"(transformer/)?diffusion_pytorch_model(-\d+-of-\d+)?|.*stage[_-]?1.*",
}
"""The pattern of the names of each stage's files, from the latest stage to the earliest."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The files that make one bundle."""

    stage: Any  # 1 to 4
    generator: list[File]  # One file, or its shards.
    config: list[File]  # The backbone's config.json from Diffusers or Wan, if there is one.
    prompt: File
    autoencoder: File
    heads: list[File]  # The state model, the depth head and its read-out, or none of them.

    @property
    def files(self) -> list[File]:
        """Every file that the conversion reads."""
        return [*self.generator, *self.config, self.prompt, self.autoencoder, *self.heads]


def _one(address: str, names: Sequence[str]) -> File:
    """Returns the first file of `names` at `address`, or else the only file of weights there."""
    found = hub.listing(address)
    weights = [file for name, file in found.items() if name.endswith((".safetensors", ".pth"))]
    if not (files := [found[name] for name in names if name in found] or weights * (len(weights) == 1)):
        raise InputError(f"{address}: has no {names[0]}; name one file of weights")
    return files[0]


def autoencoder_file(address: str | None) -> File:
    """Returns the autoencoder's weights at `address`. By default they are the Wan2.2 VAE's, from the Hub."""
    try:
        return _one(address or hub.SCHEME + release.WAN_DIFFUSERS, _VAES)
    except InputError:
        if address:
            raise
        with contextlib.suppress(InputError):
            return _one(hub.SCHEME + release.WAN, _VAES)
        raise


def _generator(source: str, stage: str | None, wanted: Sequence[str]) -> tuple[str, list[File]]:
    """Returns the stage and the files of the generator that `plan` takes from `source`."""
    found = hub.listing(source)
    weights = {name.removesuffix(".safetensors"): file for name, file in found.items() if name.endswith(".safetensors")}
    by_stage = {
        n: [f for name, f in sorted(weights.items()) if re.fullmatch(rule, name)] for n, rule in _GENERATORS.items()
    }
    stages = [stage] if stage else wanted or list(by_stage)
    if len(found) == 1:  # A single file is of the stage that was given, or else that its name says.
        stages = stages if stage else [n for n, files in by_stage.items() if files] or wanted
        by_stage = {n: list(weights.values()) for n in stages}
    if (chosen := next((n for n in stages if by_stage[n]), None)) is None:
        named = stage or next(iter(wanted), None)
        lacking = (
            f"stage-{named} weights" if named else "bundle, and no .safetensors weights that are named as published"
        )
        raise InputError(f"{source}: holds no {lacking}; name the file itself and its --stage, or another @REVISION")
    files = by_stage[chosen]
    if len(files) > 1 and "-of-" not in files[0].name:
        raise InputError(f"{source}: has both {files[0].name} and {files[1].name}; name one of them")
    return chosen, files


def plan(
    source: str,
    *,
    stage: str | None = None,
    wanted: Sequence[str] = (),
    autoencoder: str | None = None,
    prompt: str | None = None,
) -> Plan:
    """Returns the files that make a bundle of `source`, without downloading them.

    Without a `stage` it takes the first of those `wanted` that `source` has, or else its latest. The autoencoder and
    the prompt come from the addresses that are given, or else from `source`, or else from the Hub.
    """
    chosen, generator = _generator(source, stage, wanted)
    number = int(chosen[0])
    first = generator[0]
    if first.local and first.local == local_path(source):
        source = str(first.local.parent)
    found = hub.listing(hub.repository(source))
    folder = Path(first.name).parent
    beside = found | {Path(name).name: file for name, file in found.items() if Path(name).parent == folder}
    heads = [beside[name] for name in _STATE_FILES if name in beside and number >= 3]
    if heads and (missing := [name for name in _STATE_FILES if name not in beside]):
        raise InputError(f"{source}: has {heads[0].name} but no {missing[0]}; download that too, or remove both")
    vaes = [found[name] for name in _VAES if name in found and not autoencoder]
    has_prompt = release.PROMPT in beside and not prompt
    return Plan(
        number,
        generator,
        [found[name] for name in [(folder / "config.json").as_posix()] if name in found and number == 1],
        beside[release.PROMPT] if has_prompt else _one(prompt or hub.SCHEME + release.REPO, [release.PROMPT]),
        vaes[0] if vaes and (vaes[0].path or vaes[0].name == _VAES[0]) else autoencoder_file(autoencoder),
        heads,
    )


def _read_shards(paths: list[Path]) -> dict[str, tensors.Lazy]:
    found: dict[str, tensors.Lazy] = {}
    for path in paths:
        part = tensors.read(path)
        if repeated := found.keys() & part.keys():
            raise InputError(f"{path}: tensor {min(repeated)} is in another shard too; keep one model in the folder")
        found |= part
    return found


def _state_bundle(paths: list[Path], spec: ModelSpec, autoencoder: Autoencoder, provenance: dict) -> StateBundle:
    """Returns a state bundle from the authors' files of the state model, the depth head and its read-out."""
    state, depth, readout = map(tensors.read, paths)
    state_spec = infer_config.state_spec(state, depth | readout, paths[0].parent, spec.game, spec.latent_shape)
    shapes = state_spec.param_shapes()
    head_shapes, readout_shapes = _split_readout(shapes["depth_head"])
    params = {
        "state_model": torch_names.import_state_network(state, shapes["state_model"], paths[0]),
        "depth_head": torch_names.import_state_network(depth, head_shapes, paths[1])
        | torch_names.import_state_network(readout, readout_shapes, paths[2]),
    }
    return StateBundle(state_spec, params, autoencoder.fingerprint, provenance)


def _split_readout(params: Params) -> tuple[Params, Params]:
    """Splits the depth head's weights into its own and its read-out's, which the authors keep in separate files."""
    readout = {name: part for name, part in params.items() if name.startswith("net_")}
    return {name: part for name, part in params.items() if name not in readout}, readout


def to_bundle(out: Path, chosen: Plan, *, size: tuple[int, int] = WanVae.size) -> None:
    """Fetches the `chosen` files, and converts them to a bundle in `out` for video frames of `size` pixels.

    Everything is checked before anything is written, and then one tensor is in memory at a time.
    """
    if any(side % 32 for side in size):
        raise InputError(f"--size: {size[0]} x {size[1]} is not whole tokens; use multiples of 32")
    path = dict(zip(chosen.files, hub.fetch(chosen.files, converted_into=out), strict=True))
    source = path[chosen.generator[0]]
    autoencoder = infer_config.autoencoder(tensors.read(path[chosen.autoencoder]), path[chosen.autoencoder], size)
    found, config = infer_config.generator(_read_shards([path[file] for file in chosen.generator]), source)
    prompt = tensors.read(path[chosen.prompt])
    rows = prompt[_PROMPT_TENSOR].shape[-2:-1] if _PROMPT_TENSOR in prompt else (config.text_len,)
    if problem := tensors.mismatch(prompt, {_PROMPT_TENSOR: np.empty((1, *rows, config.text_dim), bool)}):
        raise InputError(f"{path[chosen.prompt]}: {problem}; use the prompt of this model")
    given = read_json(path[chosen.config[0]], dict) if chosen.config else {}
    heads = given.get("num_attention_heads") or given.get("num_heads") or config.heads
    model = presets.PAPER if config.ray_hidden else presets.PAPER_NOSCENE
    model = dataclasses.replace(model, generator=dataclasses.replace(config, heads=heads, text_len=rows[0]))
    spec = ModelSpec(
        **vars(model), stage=chosen.stage, game=COUNTER_STRIKE, latent_shape=autoencoder.config.latent_shape
    )

    provenance = {"converted_from": [f"{file} {file.commit} {file.sha256 or ''}".strip() for file in chosen.files]}
    params = torch_names.import_generator(found, spec.param_shapes(), config.patch, source)
    state = (
        _state_bundle([path[file] for file in chosen.heads], spec, autoencoder, provenance) if chosen.heads else None
    )
    print(f"Converting into {out} ...", flush=True)
    with atomic_folder(out) as draft:
        bundle.write(draft, Bundle(spec, params, autoencoder, prompt[_PROMPT_TENSOR], provenance))
        if state:
            state_bundle.save(draft / bundle.STATE, state)


def _state_files(state: StateBundle) -> list[Mapping]:
    """Returns the tensors of the authors' three files for a state bundle, with the constants that they store."""
    spec = state.spec
    maps = jnp.arange(len(state.spec.game.maps))
    constants = {
        "place_head.cell_origin": spec.cells.origins,
        "place_head.cell_mask": np.asarray(spec.cells.on_map(maps)),
        "place_head.sub_cell_centre": spec.cells.sub_cell_centres,
        "place_head.offset_bound": spec.cells.offset_bound,
    }
    for name in ("trunk", "action_encoder"):
        length = len(state.params["state_model"][name]["pos"])
        constants[f"{name}.mask"] = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    trees = state.params["state_model"], *_split_readout(state.params["depth_head"])
    state_model, *depth = (torch_names.export(tree, renames=torch_names.STATE_NETWORKS) for tree in trees)
    return [state_model | constants, *depth]


def _not_in_files(model: ModelConfig) -> Record:
    """Returns the settings that the shapes of a model's tensors do not show, and which a reader must assume."""
    generator = {key: getattr(model.generator, key) for key in ("injector_block", "frames_per_block", "patch", "eps")}
    return generator | {key: dataclasses.asdict(getattr(model, key)) for key in ("conditioning", "schedule")}


def to_authors(out: Path, source: str, *, state_model: str | None = None) -> None:
    """Writes the bundle `source` into `out` as the files that the authors' PyTorch code loads.

    The state model and the depth head are those of `state_model`, or else the bundle's own if it has them.
    """
    model = bundle.load(source)
    spec = model.spec
    state = state_model or model.state
    if model.prompt is None or hook_for(spec.generator) != NO_HOOK:
        raise InputError(
            f"{source}: has an architecture that the authors' code lacks; export a model of a paper preset"
        )
    assumed = presets.PAPER if spec.generator.ray_hidden else presets.PAPER_NOSCENE
    if changes := differences(_not_in_files(spec), _not_in_files(assumed)):
        raise InputError(f"{source}: {changes}, which the authors' files cannot say; export one with the paper's")
    named = torch_names.export(model.params, spec.generator.patch)
    if spec.distilled:
        named = {name: tensors.cast(tensor, jnp.bfloat16) for name, tensor in named.items()}
    state_files = _state_files(state_bundle.load(state, model)) if state else []
    with atomic_folder(out) as draft:
        name = "worldcast_4step_bf16" if spec.distilled else f"worldcast_stage{spec.stage}"
        tensors.write(draft / f"{name}.safetensors", named, {"format": "pt"})
        tensors.write(
            draft / release.PROMPT, {_PROMPT_TENSOR: tensors.cast(model.prompt, jnp.bfloat16)}, {"format": "pt"}
        )
        for (file, module), content in zip(_STATE_FILES.items(), state_files, strict=False):
            tensors.write(draft / file, content, {"format": "pt", "module": module})
