"""The reader of compiled programs, on programs whose transfers and work are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from wc_jax.parallel import hlo
from wc_jax.parallel.devices import DEVICES

COLLECTIVES = {
    "all-gather": (lambda x, axes: jax.lax.all_gather(x, axes, tiled=True), lambda n: n - 1),
    "all-reduce": (jax.lax.psum, lambda n: 2 * (n - 1) / n),
    "reduce-scatter": (lambda x, axes: jax.lax.psum_scatter(x, axes, tiled=True), lambda n: (n - 1) / n),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("seed", range(3))
def test_a_collective_in_a_loop_counts_on_every_trip(name, seed):
    rng = np.random.default_rng(seed)
    trips, rows, columns = (int(n) for n in rng.integers(2, 9, 3))
    axes = [("a",), ("b",), ("a", "b")][seed]
    collective, share = COLLECTIVES[name]
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    split = P(None, ("a", "b"))
    loop = jax.shard_map(
        lambda xs: jax.lax.map(lambda x: collective(x, axes), xs),
        mesh=mesh,
        in_specs=split,
        out_specs=split,
        check_vma=False,
    )
    text = jax.jit(loop).lower(np.zeros((trips, 16 * rows, columns), np.float32)).compile().as_text()
    (transfer,) = hlo.Module.parse(text, devices=4).transfers()
    assert transfer.collective == name
    assert transfer.bytes == trips * 4 * rows * columns * 4 * share(2 ** len(axes))


def test_the_roofline_of_a_product_is_the_slower_of_its_arithmetic_and_its_traffic():
    device = DEVICES["h100"]
    for rows, seconds in ((8192, 2 * 8192**3 / (device.flops / 2)), (8, 4 * 8192 * (8192 + 16) / device.bandwidth)):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, 8192), (8192, 8192)))
        text = jax.jit(jnp.dot).lower(*shapes).compile().as_text()
        assert sum(x.seconds(device) for x in hlo.Module.parse(text, devices=1).kernels()) == pytest.approx(seconds)
