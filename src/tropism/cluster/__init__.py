"""Calls a function in another process: locally, on Ray or on Spark."""
