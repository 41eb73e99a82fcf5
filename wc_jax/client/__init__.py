"""One client's block as pure functions, and a session of clients on a mesh."""
