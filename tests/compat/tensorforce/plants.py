"""Environments written against Tensorforce's interface. Each pays 1 for a right answer."""

import numpy as np

from tropism.compat.tensorforce import Environment

LENGTH = 10


class Valve(Environment):
    """Open it when the level is high. Chance earns 5 an episode, and the optimum 10."""

    def states(self):
        return dict(type="float", shape=(1,), min_value=0.0, max_value=1.0)

    def actions(self):
        return dict(type="int", num_values=2)

    def max_episode_timesteps(self):
        return LENGTH

    def reset(self):
        self.high = int(np.random.randint(2))
        return np.array([0.2 + 0.6 * self.high])

    def execute(self, actions):
        reward = float(actions == self.high)
        return self.reset(), False, reward


class Dose(Valve):
    """The right dose is 14 or 16, and each unit of error costs a half."""

    def actions(self):
        return dict(type=float, shape=(), min_value=12.0, max_value=18.0)

    def execute(self, actions):
        assert 12 <= actions <= 18
        reward = 1 - abs(actions - 14 - 2 * self.high) / 2
        return self.reset(), False, reward


class Recall(Valve):
    """The level shows only at the first of three steps, and only the last answer counts."""

    def max_episode_timesteps(self):
        return 3

    def reset(self):
        self.age = 0
        return super().reset()

    def execute(self, actions):
        self.age += 1
        return np.array([0.5]), self.age == 3, float(self.age == 3 and actions == self.high)


class Shop(Environment):
    """Nested, mixed and masked. A higher machine pays more, but one of the three is always down."""

    def states(self):
        floor = dict(down=dict(type=int, num_values=3), night=dict(type=bool))
        return dict(floor=floor, load=dict(type="float", shape=2))

    def actions(self):
        speed = dict(type="float", shape=(2,), min_value=0.0, max_value=4.0)
        return dict(machine=dict(type="int", num_values=3), rush=dict(type="bool"), speed=speed)

    def reset(self):
        self.down = int(np.random.randint(3))
        floor = dict(down=self.down, night=True)
        return dict(floor=floor, load=[0.5, 0.1], machine_mask=np.arange(3) != self.down)

    def execute(self, actions):
        assert actions["machine"] != self.down
        assert type(actions["rush"]) is bool
        assert actions["speed"].shape == (2,)
        reward = float(actions["machine"] == (1 if self.down == 2 else 2))
        return self.reset(), False, reward


class Valves(Valve):
    """Vectorised. Instance `i` ends by itself after `LENGTH - i` steps."""

    def is_vectorizable(self):
        return True

    def reset(self, num_parallel=None):
        self.indices, self.age = np.arange(num_parallel), 0
        return self.indices.copy(), self._draw()

    def _draw(self):
        self.high = np.random.randint(2, size=len(self.indices))
        return 0.2 + 0.6 * self.high[:, None]

    def execute(self, actions):
        self.age += 1
        reward, terminal = 1.0 * (actions == self.high), self.age >= LENGTH - self.indices
        self.indices = self.indices[~terminal]
        return self.indices.copy(), self._draw(), terminal, reward


def play(agent, environment, episodes):
    """The act-observe loop."""
    for _ in range(episodes):
        states, terminal = environment.reset(), False
        while not terminal:
            states, terminal, reward = environment.execute(actions=agent.act(states=states))
            agent.observe(terminal=terminal, reward=reward)


def score(agent, environment, episodes=20):
    total = 0.0
    for _ in range(episodes):
        states, internals, terminal = environment.reset(), agent.initial_internals(), False
        while not terminal:
            actions, internals = agent.act(states, internals, independent=True, deterministic=True)
            states, terminal, reward = environment.execute(actions=actions)
            total += reward
    return total / episodes
