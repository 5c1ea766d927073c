"""The agent: an algorithm's state, its update step, and the act and observe loop."""
