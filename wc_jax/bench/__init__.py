"""The benchmark. It needs only JAX, Flax and optax, and uses PyTorch and Diffusers for a baseline if they are there."""
