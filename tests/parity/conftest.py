import jax
import pytest


@pytest.fixture(autouse=True)
def exact_products():
    """The cases were computed in float32, which an accelerator by default multiplies in fewer bits."""
    with jax.default_matmul_precision("highest"):
        yield
