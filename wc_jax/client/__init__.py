"""A client, which generates one player's view, as pure functions, and a driver that runs clients on a mesh."""
