"""Checks of the arguments that a user passes to the API."""

from wc_jax.errors import InputError


def require_choice(name: str, value: object, choices: tuple) -> None:
    """Raises an error unless the option `name` is one of the `choices`."""
    if value not in choices:
        raise InputError(f"{name}: is {value!r}; choose from {', '.join(map(repr, choices))}")


def require_integer(name: str, value: int, low: int, high: int) -> None:
    """Raises an error unless the option `name` is a whole number in that range."""
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise InputError(f"{name}: is {value!r}; choose a whole number from {low} to {high}")
