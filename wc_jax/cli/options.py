"""The kinds of option that several commands share. Importing this is instant."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, Token
from cyclopts.validators import Number

from wc_jax.game import MAX_CLIENTS
from wc_jax.system.paths import local_path


def _whole_number(_: type, tokens: Sequence[Token]) -> int:
    """Refuses 1.5, which Cyclopts would round."""
    if not re.fullmatch(r"\s*[-+]?\d+\s*", tokens[0].value):
        raise ValueError("Must be a whole number.")
    return int(tokens[0].value)


def between(low: int, high: int | None = None) -> Parameter:
    """Returns the annotation of a whole number from `low` to `high`."""
    return Parameter(converter=_whole_number, validator=Number(gte=low, lte=high))


Count = Annotated[int, between(1)]
Index = Annotated[int, between(0)]
Seed = Annotated[int, between(0, 2**30)]
Clients = Annotated[int, between(1, MAX_CLIENTS)]
Seconds = Annotated[float, Parameter(validator=Number(gte=0.1, lte=86_400))]
Size = Annotated[tuple[int, int], Parameter(validator=Number(gte=8, lte=2048))]
Local = Annotated[Path, Parameter(converter=lambda _, tokens: local_path(tokens[0].value))]
Quantization = Literal["off", "auto", "int8", "fp8"]
OptionalValue = Parameter(consume_multiple=(0, 1))
Unparsed = Annotated[str, Parameter(allow_leading_hyphen=True, show=False)]


@Parameter(name="*")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The arguments of `wc_jax.load`."""

    model: str = "shipped:stage4"
    """doom, mini, a bundle's folder, or hf://OWNER/NAME."""
    state_model: str | None = None
    """A state bundle. By default it is the model's own, or the shipped one."""
    autoencoder: str | None = None
    """Another decoder for the same latents, such as taew2_2's file."""
    steps: Annotated[int, between(1, 1000)] | None = None
    """Denoising steps for each block. By default it is the model's own number."""
    prefill_every: Annotated[int, between(1, 64)] | None = None
    """Carry the KV cache and the memory for this many blocks. By default it is the model's own number."""
    quantize: Quantization = "off"
    """Multiply by the large matrices in eight bits. auto chooses the format by the device."""
    chips: Count = 1
    """Split each client's generator over this many devices."""
    tracking: Literal["auto", "steady", "plain", "uncorrected"] = "auto"
    """As suits the state bundle; walls and gliding corrections; the paper's filter; or walls and no state model."""

    @property
    def arguments(self) -> dict:
        """These options, as `wc_jax.load` takes them."""
        arguments = dataclasses.asdict(self)
        return {"name": arguments.pop("model"), **arguments}


@Parameter(name="*")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """What `evaluate` and `ablate` score, and with which networks. Those need the torch extra."""

    seconds: Seconds = 10.0
    """The length of each rollout."""
    stretches: Count | None = None
    """Score only this many segments. By default all that are held out are scored."""
    perceptual: Annotated[list[str] | None, OptionalValue] = None
    """Measure a perceptual distance, with microsoft/resnet-18 or the network that is named."""
    fvd: Annotated[list[str] | None, OptionalValue] = None
    """Measure a Fréchet video distance, with MCG-NJU/videomae-base or the network that is named."""
    detector: Annotated[list[str] | None, OptionalValue] = None
    """Find players with hustvl/yolos-small or the network that is named, instead of by their suits."""

    @property
    def arguments(self) -> dict:
        """These options, as `wc_jax.evaluation.evaluate.evaluate` takes them."""
        usual = {"perceptual": "microsoft/resnet-18", "fvd": "MCG-NJU/videomae-base", "detector": "hustvl/yolos-small"}
        named = {key: getattr(self, key) for key in usual}
        networks = {key: [*names, usual[key]][0] for key, names in named.items() if names is not None}
        return {"seconds": self.seconds, "stretches": self.stretches, **networks}


USUAL_MODEL = ModelOptions()
USUAL_SCORING = ScoringOptions()
