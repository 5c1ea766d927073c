"""Trains a policy on recorded episodes or on a teacher."""
