"""Optimisers. `add_sign` and `power_sign` are public Optax transformations."""

from tropism.optim.sign import add_sign, power_sign

__all__ = ["add_sign", "power_sign"]
