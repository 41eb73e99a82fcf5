"""The networks that read a player's position and its view's depth from latents."""
