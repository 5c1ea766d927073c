"""Writes a policy as a file that runs without Tropism."""
