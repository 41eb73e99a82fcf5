"""The networks behind `wc_jax.models.autoencoder`. Pixels are [B, T, height, width, 3] in 0..1."""
