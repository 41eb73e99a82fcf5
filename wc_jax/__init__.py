"""WorldCast, a multiplayer video world model, in JAX and Flax.

    model = wc_jax.load("doom")
    session = model.session(players=2)
    step = session.step([wc_jax.Action(buttons=["forward"], yaw=10), wc_jax.Action()])

Every docstring uses the same axis letters: B batch, N clients, P player slots, F latent frames, T video frames, K
latent frames in a block, V video frames in a latent frame, Q ticks in a video frame, H x W the latent grid, h x w the
token grid, S tokens in a frame, C latent channels and D the model's width. Lengths are in the game's units (u), and
angles are in degrees.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wc_jax.errors import InputError

if TYPE_CHECKING:
    from wc_jax import env
    from wc_jax.api.actions import Action
    from wc_jax.api.loading import load
    from wc_jax.api.model import WorldModel
    from wc_jax.api.session import Session, Snapshot, Step
    from wc_jax.api.starts import Start
    from wc_jax.api.windows import read_windows

__all__ = ["Action", "InputError", "Session", "Snapshot", "Start", "Step", "WorldModel", "env", "load", "read_windows"]

_MODULES = {
    "Action": "actions",
    "Session": "session",
    "Snapshot": "session",
    "Start": "starts",
    "Step": "session",
    "WorldModel": "model",
    "load": "loading",
    "read_windows": "windows",
}


def __getattr__(name: str) -> Any:
    """Imports JAX only when a name is used, so that the command line answers at once."""
    if name == "env":
        return importlib.import_module("wc_jax.env")
    if name in _MODULES:
        return getattr(importlib.import_module(f"wc_jax.api.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'wc_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
