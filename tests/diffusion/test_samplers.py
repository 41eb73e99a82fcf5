import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import normal
from wc_jax.diffusion import samplers, unipc
from wc_jax.diffusion.schedule import Schedule

SCHEDULE = Schedule(shift=1.0)
MEAN = 2.0
STD = 0.5


def gaussian_flow(x, t):
    sigma = t / 1000
    clean = MEAN + (1 - sigma) * STD**2 * (x - (1 - sigma) * MEAN) / ((1 - sigma) ** 2 * STD**2 + sigma**2)
    return (x - clean) / sigma


def test_unipc_converges_to_the_exact_transport():
    noise = normal(256)
    errors = [np.abs(unipc.solve(gaussian_flow, SCHEDULE, noise, n)[-1] - (MEAN + STD * noise)).max() for n in (5, 40)]
    assert errors[1] < 0.02 < errors[0]


@pytest.mark.parametrize("exit_step", range(4))
def test_an_exit_step_equals_a_shorter_schedule(exit_step):
    noise = jnp.asarray(normal(4, 64))
    short = Schedule(1.0, SCHEDULE.steps[: exit_step + 1])
    stopped = samplers.sample_distilled(SCHEDULE, gaussian_flow, noise, exit_step=jnp.array(exit_step))
    np.testing.assert_allclose(stopped, samplers.sample_distilled(short, gaussian_flow, noise), atol=1e-5)
