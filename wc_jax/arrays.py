"""The type of an array in a pytree that is built on the host and used on a device."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A NumPy or a JAX array. A union would make every use narrow it first."""
