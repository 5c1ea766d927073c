"""Reads a plant's log as episodes. Only `read` can be imported without pandas."""
