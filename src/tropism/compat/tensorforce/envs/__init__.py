"""Mixins that implement environments. `environment.py` combines each with `Environment`."""
