"""`wc-jax plan`: whether a stage fits on some devices, before anyone pays for them."""

from wc_jax.cli.experiment import read_config
from wc_jax.errors import InputError
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY
from wc_jax.training import report
from wc_jax.training.config import StageConfig
from wc_jax.training.plan import Plan
from wc_jax.training.stand_ins import assumed_spec


def plan(arguments: list[str], devices: int, device: str = "h100", utilisation: float = report.UTILISATION) -> None:
    config = read_config(arguments)
    if not isinstance(config, StageConfig):
        raise InputError("--config: is not a stage of the generator; name one that is")
    config.mesh_shape(devices)
    planned = Plan.of(config, assumed_spec(config), devices, USABLE_MEMORY * DEVICES[device].memory)
    print(*report.plan_lines(planned, device, utilisation), sep="\n")
    planned.require_fit()
    print(f"It fits the {planned.room / 1e9:.1f} GB that are usable.")
