"""The video autoencoders, behind the interface in `autoencoder.py`. Their pixels are [B, T, height, width, 3], 0..1."""
