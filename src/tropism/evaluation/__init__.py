"""Measures and inspects policies and environments."""
