"""Estimates from its shapes whether some devices can serve the paper's model. Nothing is allocated."""

import math
from typing import Any, NamedTuple

import jax

from wc_jax.api.memory import Needs
from wc_jax.errors import InputError
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.presets import MODELS
from wc_jax.models.quantized import Quantization, format_for
from wc_jax.parallel.devices import CARDS, USABLE_MEMORY
from wc_jax.training.planning import cost

_IN_EIGHT_BITS = 0.7  # The share of a block's time that is spent in the large matrices' products.


class Choice(NamedTuple):
    """How the clients run. The fields are options of `wc-jax plan`."""

    preset: str = "paper"
    quantize: Quantization = "off"
    prefill_every: int | None = None
    decoder: str = "wan"


def _decoding_flops(needs: Needs) -> float:
    """Returns the FLOPs with which the decoder makes a block's frames."""
    latents = jax.ShapeDtypeStruct((1, 1, *needs.spec.latent_shape), "float32")
    _, state = jax.eval_shape(Autoencoder.decode, needs.autoencoder, latents)
    lowered: Any = jax.jit(Autoencoder.decode).lower(needs.autoencoder, latents, state)
    return needs.spec.block * lowered.cost_analysis()["flops"]


def print_plan(clients: int, choice: Choice, *, devices: int, kind: str, utilisation: float) -> None:
    """Prints each way of splitting `clients` over `devices` of a `kind`, and then a verdict. None may fit."""
    device = CARDS[kind]
    eight_bits = format_for(choice.quantize, device.capability)
    model = MODELS[choice.preset].sampled(prefill_every=choice.prefill_every)
    needs = Needs.of_release(WanVae() if choice.decoder == "wan" else TinyVae(), eight_bits=eight_bits, model=model)
    spec = needs.spec
    room = USABLE_MEMORY * device.memory
    rate = utilisation * device.flops * spec.clock.block_seconds
    gain = {None: 1, "int8": device.int8, "fp8": 2 if device.capability >= 8.9 else 1}[eight_bits]
    flops = cost.block_flops(spec, 1 + spec.sampling.recent + 2 * spec.block)
    generating = flops * (1 - _IN_EIGHT_BITS + _IN_EIGHT_BITS / gain) / rate
    decoding = _decoding_flops(needs) / rate
    fitting = []
    for chips in (n for n in range(1, min(devices, 8) + 1) if math.gcd(spec.generator.heads, devices) % n == 0):
        groups = max(n for n in range(1, devices // chips + 1) if clients % n == 0)
        own = clients // groups
        parts = needs.parts(own, chips)
        peak = sum(parts.values())
        seconds = own * (generating / chips + decoding)
        fitting += [(seconds, chips, peak)] * (peak <= room)
        print(f"--chips {chips}: {own} client(s) on each of {groups} x {chips} {kind}. GB on each device:")
        for name, size in (parts | {"= peak, estimated": peak}).items():
            print(f"  {name:32}{size / 1e9:8.2f}")
        print(f"  A second of video takes {seconds:.2f} s, of which {own * decoding:.2f} are decoding.")
    if not fitting:
        raise InputError(
            f"--serve: {clients} client(s) do not fit the {room / 1e9:.1f} GB usable; "
            "try --quantize auto, --decoder taew2_2 or more --devices"
        )
    seconds, chips, peak = min(fitting)
    speed = f"{'can' if seconds <= 1 else 'cannot'} run in real time at {utilisation:.0%} of the peak rate"
    print(f"With --chips {chips} it fits, in {peak / 1e9:.1f} of {room / 1e9:.1f} usable GB, and {speed}.")
