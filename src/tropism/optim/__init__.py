"""Optimisers: by name, or as any function from a learning rate to an Optax transformation."""
