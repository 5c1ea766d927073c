"""The policy: one thing that maps raw observations to legal actions in the user's units."""
