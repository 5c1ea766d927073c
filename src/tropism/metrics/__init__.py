"""Accumulates, logs and plots a run's metrics."""
