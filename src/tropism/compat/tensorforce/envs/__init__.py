"""Implementations of Tensorforce's `Environment`."""
