"""The command line of the scripts in `experiments/`. A `ConfigDict` stops here."""

import re
import sys
from pathlib import Path

from absl import flags, logging
from ml_collections import config_flags

from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.training.config import DistillConfig, FlowConfig, RunConfig

_USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"


def parse_arguments(argv: list[str], stage: int) -> tuple[RunConfig, Path]:
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values)
    try:
        extra = values(argv)[1:]
        settings = values.config and values.config.to_dict()
    except (flags.Error, AttributeError, KeyError, IndexError, OSError, TypeError, ValueError, SyntaxError) as error:
        cause = re.sub(r"\s+", " ", str(error.args[0] if error.args else error)).strip(". ")
        raise InputError(f"{cause}; the arguments are {_USAGE}") from None
    if extra or not settings or not values.workdir:
        raise InputError(f"{extra[0] + ' is not expected' if extra else 'an argument is missing'}; pass {_USAGE}")
    if settings.get("stage") != stage:
        raise InputError(
            f"--config: is for stage {settings.get('stage')}, but this script runs stage {stage}; use its own"
        )
    return parse(settings, DistillConfig if stage == 4 else FlowConfig, "config"), Path(values.workdir).expanduser()


def main(stage: int, description: str | None) -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(f"{description}\nusage: python {sys.argv[0]} {_USAGE}")
        return
    with process.one_line_errors():
        config, workdir = parse_arguments(sys.argv, stage)
        from wc_jax.cli.stage import run_stage  # Slow to import, so a typing error does not wait for it.

        logging.set_verbosity(logging.ERROR)
        flags.FLAGS.mark_as_parsed()  # Grain reads flags of its own.
        process.cache_compilations()
        run_stage(config, workdir)
