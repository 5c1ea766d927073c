"""Trains one run, from its start or from a checkpoint."""
