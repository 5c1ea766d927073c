"""Environments from co-simulation FMUs, through FMPy."""
