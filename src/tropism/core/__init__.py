"""Spaces, settings and the mathematics that every algorithm shares."""
