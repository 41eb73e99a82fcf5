"""`python -m wc_jax.bench`: the benchmark on random weights, for a machine that has little but JAX."""

import argparse

from wc_jax.bench import options, report

report.main(**vars(options.parser(argparse.ArgumentParser, "python -m wc_jax.bench", bundles=False).parse_args()))
