"""WorldCast, a multiplayer video world model, in JAX and Flax.

Axis letters, used in every docstring: B batch, F latent frames, T video frames, P player slots, Q ticks in a video
frame, H x W the latent grid, h x w the token grid, S tokens in a frame, C latent channels, D model width. Lengths are
in the game's units (u) and angles in degrees.
"""
