"""`wc-jax plan`: whether a stage fits on some devices, before anyone pays for them."""

import dataclasses
from collections.abc import Iterator

from wc_jax.cli.experiment import read_config
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE, DOOM
from wc_jax.models.codecs.patches import PatchCodec
from wc_jax.models.codecs.wan import WanVae
from wc_jax.parallel.devices import DEVICES
from wc_jax.parallel.mesh import require_layout
from wc_jax.spec import ModelSpec
from wc_jax.training import cost
from wc_jax.training.config import StageConfig

_USABLE = 0.9  # Of a device's memory. The runtime and fragmentation take the rest.
_MAX_DEVICES = 4096


def spec_for(config: StageConfig) -> ModelSpec:
    """Without reading any data: a model with a prompt is taken to be for Counter-Strike, and any other for Doom."""
    game, codec = (COUNTER_STRIKE, WanVae()) if config.model.generator.text_dim else (DOOM, PatchCodec())
    return ModelSpec(**vars(config.model), stage=config.stage, game=game, latent_shape=codec.latent_shape)


def _remedies(config: StageConfig, devices: int) -> Iterator[tuple[str, StageConfig, int]]:
    """Layouts that train the same run, from the fewest devices up."""
    for count in (n for n in range(devices, _MAX_DEVICES + 1) if config.batch_size % n == 0):
        rows = config.batch_size // count
        for parts in (n for n in range(1, rows + 1) if rows % n == 0):
            options = [f"--devices {count}"] * (count != devices) + ["--config.fsdp=0"] * bool(config.fsdp)
            options += [f"--config.accumulate={parts}"] * (parts != config.accumulate)
            yield " ".join(options), dataclasses.replace(config, fsdp=0, accumulate=parts), count


def plan(arguments: list[str], devices: int, device: str = "h100") -> None:
    config = read_config(arguments)
    if not isinstance(config, StageConfig):
        raise InputError("--config: is not a stage of the generator; name one that is")
    require_layout(config.batch_size, config.fsdp, config.accumulate, devices)
    spec = spec_for(config)
    shapes, flops = cost.state_shapes(config, spec), cost.step_flops(config, spec)

    def peak(config: StageConfig, devices: int) -> float:
        return sum(sum(part.values()) for part in cost.memory(config, spec, devices, shapes))

    state, step = cost.memory(config, spec, devices, shapes)
    needed, room = peak(config, devices), _USABLE * DEVICES[device].memory
    print(f"Stage {config.stage}, batch {config.batch_size}, on {devices} x {device}. GB on each device:")
    for name, size in (state | {"= state": sum(state.values())} | step | {"= peak, estimated": needed}).items():
        print(f"  {name:28}{size / 1e9:8.2f}")
    print(f"A step is {flops / 1e12:,.2f} TFLOP: {flops / devices / DEVICES[device].flops:.3g} s at the peak rate.")
    if needed > room:
        remedies = [next((text for text, other, n in _remedies(config, devices) if peak(other, n) <= room), "")]
        remedies += [f"--device {name}" for name, other in DEVICES.items() if needed <= _USABLE * other.memory][:1]
        advice = f"it would with {', or '.join(filter(None, remedies))}" if any(remedies) else "lower --config.frames"
        raise InputError(
            f"the step needs {needed / 1e9:.1f} GB, and does not fit the {room / 1e9:.1f} usable; {advice}"
        )
    print(f"It fits the {room / 1e9:.1f} GB that are usable.")
