"""Runs a traced JAX function in NumPy, or writes it as ONNX or C."""
