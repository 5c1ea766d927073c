"""Sends runs to MLflow from another process, so that a server cannot hold up training."""
