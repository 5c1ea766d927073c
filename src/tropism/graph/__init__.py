"""A traced JAX function as a flat list of operations, to be run by something other than XLA."""
