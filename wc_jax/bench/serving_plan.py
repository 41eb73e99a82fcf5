"""Estimates from its shapes whether some devices can serve the paper's model. Nothing is allocated."""

import math
from typing import Any

import jax

from wc_jax.api.memory import Needs
from wc_jax.errors import InputError
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY
from wc_jax.training.planning import cost


def _decoding_flops(needs: Needs) -> float:
    """Returns the FLOPs with which the decoder makes a block's frames."""
    latents = jax.ShapeDtypeStruct((1, 1, *needs.spec.latent_shape), "float32")
    _, state = jax.eval_shape(Autoencoder.decode, needs.autoencoder, latents)
    lowered: Any = jax.jit(Autoencoder.decode).lower(needs.autoencoder, latents, state)
    return needs.spec.block * lowered.cost_analysis()["flops"]


def print_plan(clients: int, *, devices: int, kind: str, utilisation: float, fp8: bool) -> None:
    """Prints each way of splitting `clients` over `devices` of a `kind`, and raises an error if none fits."""
    needs = Needs.of_release(WanVae(), fp8=fp8)
    spec = needs.spec
    room = USABLE_MEMORY * DEVICES[kind].memory
    rate = utilisation * DEVICES[kind].flops * spec.clock.block_seconds
    generating = cost.block_flops(spec, 1 + spec.sampling.recent + 2 * spec.block) / rate
    decoding = _decoding_flops(needs) / rate
    fitting = []
    for chips in (n for n in range(1, min(devices, 8) + 1) if math.gcd(spec.generator.heads, devices) % n == 0):
        groups = max(n for n in range(1, devices // chips + 1) if clients % n == 0)
        own = clients // groups
        parts = needs.parts(own, chips)
        peak = sum(parts.values())
        fitting += [chips] * (peak <= room)
        print(f"--chips {chips}: {own} client(s) on each of {groups} x {chips} {kind}. GB on each device:")
        for name, size in (parts | {"= peak, estimated": peak}).items():
            print(f"  {name:28}{size / 1e9:8.2f}")
        seconds = f"{own * (generating / chips + decoding):.2f} s, of which {own * decoding:.2f} are Wan's decoder"
        print(f"  At {utilisation:.0%} of the peak rate, a second of video takes {seconds}.")
    if not fitting:
        raise InputError(f"--serve: {clients} client(s) do not fit the {room / 1e9:.1f} GB usable; use more --devices")
    print(f"It fits the {room / 1e9:.1f} GB that are usable with --chips {' or '.join(map(str, fitting))}.")
