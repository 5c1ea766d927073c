"""Conversion of users' observations, actions and masks to stored arrays, and back."""
