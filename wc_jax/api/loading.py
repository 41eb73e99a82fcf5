"""Loads a model from a name, a folder or the Hub."""

import dataclasses
import os
import sys
import typing
from typing import Any

import jax

from wc_jax.api.arguments import require_choice, require_integer
from wc_jax.api.memory import Needs
from wc_jax.api.model import WorldModel
from wc_jax.data import published
from wc_jax.data.rounds import Round
from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, even_steps
from wc_jax.errors import InputError
from wc_jax.models import serving
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.quantized import Quantization, format_for
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.spec import TrackingMode
from wc_jax.parallel import compiler, devices, hosts
from wc_jax.weights import bundle, hub, release, shipped, sources

FASTEST = "fastest"
"""Stands for the quickest decoder that is at hand."""

_MAX_CHIPS = 64
_MOST_CARRIED = 64


def _with_steps(spec: ModelSpec, steps: int) -> ModelSpec:
    """Returns `spec` set to denoise in that many steps: evenly spaced ones if it is distilled, or else UniPC's."""
    require_integer("steps", steps, 1, NUM_TRAIN_TIMESTEPS)
    if steps == spec.denoising_steps:
        return spec
    if spec.distilled or (steps == 1 and spec.block_causal):  # One step is the same in both samplers.
        return dataclasses.replace(spec, stage=4, schedule=dataclasses.replace(spec.schedule, steps=even_steps(steps)))
    if steps == 1:
        raise InputError(f"steps: a model from stage {spec.stage} takes 2 or more; raise it")
    return spec.sampled(solver_steps=steps)


def load(
    name: str | os.PathLike = "doom",
    *,
    state_model: str | os.PathLike | None = None,
    autoencoder: str | os.PathLike | None = FASTEST,
    steps: int | None = None,
    few_steps: bool = False,
    prefill_every: int | None = None,
    quantize: Quantization = "off",
    chips: int = 1,
    tracking: TrackingMode = "auto",
    clients: int = 0,
) -> WorldModel:
    """Loads a model.

    Args:
        name: "doom" or "mini" for a shipped model, a bundle's folder such as a run's `model`, or "hf://OWNER/NAME". A
            model from the Hub is downloaded and converted once.
        state_model: A state bundle. By default it is the model's own, or else the shipped one.
        autoencoder: Another decoder for the same latents, such as taew2_2's file, or None for the model's own. By
            default, a small one that is in the cache's `decoders` folder replaces Wan2.2's.
        steps: The denoising steps for each block. By default it is the number that the model was made for.
        few_steps: Samples a stage-3 model as if it were distilled, instead of with UniPC. "mini" always is.
        prefill_every: Carries the KV cache and the memory for this many blocks, which is quicker. By default it is the
            number that the model was trained with.
        quantize: Multiplies by the generator's large matrices in eight bits. "auto" chooses "int8" or "fp8" by the
            device. The error on the authors' model is not known.
        chips: Splits each client's generator over this many of a host's devices, which then need less memory each.
        tracking: With "steady", walls stop a player and corrections glide. "plain" is the paper's filter, and
            "uncorrected" is "steady" without the state model. "auto" is "plain" for the authors' model, else "steady".
        clients: Refuses to download a model of the paper's size if this many clients would not fit the devices.

    Raises:
        InputError: If a file is missing or does not suit the others. The message says what to do.
    """
    name = os.fspath(name)
    devices.require_no_fork()
    devices.use_most_of_gpus()
    compiler.keep_programs()
    require_integer("chips", chips, 1, _MAX_CHIPS)
    if chips > (count := jax.local_device_count()):
        raise InputError(f"chips: is {chips}, but this host has {count} device(s); lower it")
    require_choice("tracking", tracking, typing.get_args(TrackingMode))
    require_choice("quantize", quantize, typing.get_args(Quantization))
    eight_bits = format_for(quantize, devices.capability())
    if eight_bits == "fp8" and jax.default_backend() == "gpu" and not devices.has_tensor_cores("fp8"):
        print("This GPU cannot multiply in FP8, which here saves memory and costs time.", file=sys.stderr)
    decoder = os.fspath(autoencoder) if autoencoder else None
    fastest = sources.fastest_decoder() if decoder == FASTEST else None
    decoder = None if decoder == FASTEST else decoder

    def require_memory(stored: int) -> None:
        if clients and stored >= release.GENERATOR_BYTES:
            config = sources.autoencoder(file).config if (file := decoder or fastest) else WanVae()
            Needs.of_release(config, eight_bits=eight_bits).require(clients, chips)

    loaded = bundle.load(sources.model(name, before_download=require_memory))
    spec = loaded.spec
    few_steps = few_steps or (name in shipped.MODELS and not spec.distilled)
    serving.require_chips(spec.generator, chips)
    if few_steps and not spec.block_causal:
        raise InputError(f"{name}: is from stage {spec.stage}, and cannot take few steps; name one from stage 3")
    if spec.distilled and steps not in (None, spec.denoising_steps):
        print(f"{name} was distilled to {spec.denoising_steps} step(s), and has not learnt {steps}.", file=sys.stderr)
    if few_steps:
        spec = dataclasses.replace(spec, stage=4)
    if prefill_every is not None:
        require_integer("prefill_every", prefill_every, 1, _MOST_CARRIED)
        spec = spec.sampled(prefill_every=prefill_every)
    loaded = dataclasses.replace(loaded, spec=spec if steps is None else _with_steps(spec, steps))
    if autoencoder == FASTEST and isinstance(loaded.autoencoder.config, WanVae):
        decoder = fastest
        hosts.say(f"Decoding with {decoder}." if decoder else "Decoding with Wan2.2's VAE, as no faster one is here.")
    if decoder:
        other = sources.autoencoder(decoder, loaded.autoencoder.config.size)
        if other.fingerprint != loaded.autoencoder.fingerprint:
            raise InputError(f"{decoder}: has another latent space than {name}; use the model's own autoencoder")
        loaded = dataclasses.replace(loaded, autoencoder=other)
    state_model = state_model or loaded.state
    return WorldModel(
        loaded,
        name=name,
        state_model_name=os.fspath(state_model) if state_model else None,
        autoencoder_name=decoder,
        few_steps=few_steps,
        eight_bits=eight_bits,
        chips=chips,
        tracking=tracking,
    )


def load_with_round(
    name: str, *, data: str | None, round: str | None, clients: int | None, **options: Any
) -> tuple[WorldModel, Round]:
    """Loads a model for clients, and a recorded round. Nothing is downloaded unless the round exists and they fit."""
    if hub.is_address(source := data or name):
        round = round or published.usual_round(source)
        published.require_round(source, round)
    model = load(name, clients=clients or jax.process_count(), **options)
    model.require_causal()
    game_round = model.open_round(data, round)
    model = model.for_game(game_round.game)
    return model, dataclasses.replace(game_round, game=model.game)
