"""The driver that trains a team of agents in PettingZoo environments."""
