"""The agent: an algorithm's state, the one way to update it, and the user's own loop."""
