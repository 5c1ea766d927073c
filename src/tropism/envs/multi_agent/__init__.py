"""Environments of several agents, which the rest of Tropism steps as one."""
