"""Reads a plant's log as episodes. Only `columns` can be imported without pandas."""
