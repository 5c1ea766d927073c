"""Networks: an encoder built from the observation space, an optional memory, a torso, and heads."""
