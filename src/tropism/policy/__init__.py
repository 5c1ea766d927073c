"""Policies, which map raw observations to legal actions in the user's units."""
