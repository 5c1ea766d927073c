"""Plain Python helpers. Importing them does not import JAX."""
