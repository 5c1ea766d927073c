"""Environments written in JAX: their protocol, and the built-in ones."""
