"""Drivers run environments and pass trajectories to a learner, whatever its algorithm."""
