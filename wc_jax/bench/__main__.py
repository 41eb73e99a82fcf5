"""`python -m wc_jax.bench`: the benchmark on random weights, for a machine that has little but JAX."""

import argparse

from wc_jax.bench import options, report

parser = argparse.ArgumentParser("python -m wc_jax.bench", description=__doc__, argument_default=argparse.SUPPRESS)
options.declare(parser.add_argument)
report.main(**vars(parser.parse_args()))
