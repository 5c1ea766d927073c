"""Experience: trajectories, buffers and batches."""
