"""Presents a decision tree as rules and as a picture."""
