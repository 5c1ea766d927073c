"""Translates Tensorforce's agent specifications into Tropism's settings."""
