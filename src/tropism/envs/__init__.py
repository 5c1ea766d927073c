"""Environments: Gymnasium's on the host, and compiled ones, some of which are built in."""
