"""Trains many runs: several seeds, or a search over settings."""
