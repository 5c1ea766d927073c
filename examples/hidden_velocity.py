"""CartPole without its two velocities, which a policy can recover only from memory.

tropism train hidden_velocity:CartPoleNoVelocity-v1 --set network.recurrent=lstm
"""

import gymnasium as gym
from gymnasium.wrappers import TransformObservation


def make():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return TransformObservation(env, lambda observation: observation[::2], space)


gym.register("CartPoleNoVelocity-v1", entry_point=make)
