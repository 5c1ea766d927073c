"""Environments and helpers for the tests of sets, graphs and pointers."""

import gymnasium as gym
import jax
import numpy as np
from gymnasium import spaces

import tropism
from tropism.data.trajectory import stack_observations
from tropism.spaces.validation import read_observation

UNIT = spaces.Box(0.0, 1.0, ())


class Largest(gym.Env):
    """Pays 1 for the largest of 2 to `most` numbers, three times. It raises for an absent index."""

    observation_space = spaces.Dict(sizes=spaces.Sequence(UNIT, stack=True))
    action_space = spaces.Discrete(40)

    def __init__(self, most=6):
        self.most, self.time = most, 0

    def _observe(self):
        count = self.np_random.integers(2, self.most + 1)
        self.sizes = self.np_random.random(count, np.float32)
        return {"sizes": self.sizes}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        reward, self.time = float(self.sizes[action] == self.sizes.max()), self.time + 1
        return self._observe(), reward, self.time == 3, False, {}


LARGEST = tropism.Network(pointers={"action": "sizes"})


class Plant(gym.Env):
    """Has every kind of set and of pointer. It raises for an illegal action."""

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(
            spaces.Dict(
                size=spaces.Box(0.0, 9.0, (2,)),
                due=spaces.Box(0.0, 2e9, (), np.float64),
                kind=spaces.Discrete(3, start=1),
                steps=spaces.Sequence(UNIT, stack=True),
            )
        ),
        machines=spaces.Graph(spaces.Box(0.0, 1.0, (2,)), spaces.Discrete(2)),
        speeds=spaces.Box(0.0, 1.0, (3, 2)),
        busy=spaces.MultiBinary(3),
        note=spaces.Text(5, min_length=0, charset="abc"),
        order=spaces.OneOf([spaces.Discrete(2), spaces.Box(0.0, 1.0, (2,))]),
        clock=UNIT,
    )
    action_space = spaces.Dict(
        job=spaces.Discrete(13, start=-1),
        machine=spaces.Discrete(5),
        share=spaces.Box(0.0, 1.0, (12,)),
        wake=spaces.MultiBinary(3),
        mode=spaces.Discrete(2),
    )
    DECLARED = tropism.Network(
        sets={"crews": ("speeds", "busy")},
        ordered="jobs.steps",
        pointers={"job": "jobs", "machine": "machines", "share": "jobs", "wake": "crews"},
        item_size=8,
        item_layers=1,
        hidden=(16,),
    )

    def _job(self, rng):
        steps = rng.random(rng.integers(3), np.float32)
        due, kind = 1.7e9 + 10 * rng.random(), rng.integers(1, 4)
        return {"size": 9 * rng.random(2, np.float32), "due": due, "kind": kind, "steps": steps}

    def _observe(self):
        rng = self.np_random
        jobs, machines, edges = rng.integers(11), rng.integers(1, 6), rng.integers(7)
        links = rng.integers(machines, size=(edges, 2))
        graph = rng.random((machines, 2), np.float32), rng.integers(2, size=edges), links
        observation = {
            "jobs": tuple(self._job(rng) for _ in range(jobs)),
            "machines": spaces.GraphInstance(*graph),
            "speeds": rng.random((3, 2), np.float32),
            "busy": rng.integers(2, size=3, dtype=np.int8),
            "note": "".join(rng.choice(list("abc"), rng.integers(6))),
            "order": (0, rng.integers(2)) if rng.random() < 0.5 else (1, rng.random(2, np.float32)),
            "clock": np.float32(self.time / 5),
        }
        self.pairs = rng.random((1 + jobs, machines)) < 0.5
        self.pairs[rng.integers(1 + jobs), rng.integers(machines)] = True
        return observation, {"action_mask": {("job", "machine"): self.pairs}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        assert action in self.action_space
        assert self.pairs[action["job"] + 1, action["machine"]]
        self.time += 1
        observation, info = self._observe()
        return observation, float(action["mode"]), False, self.time == 5, info


def scrambled_agent(settings, env, spread=0.2):
    """Return an agent with random weights, and with the statistics and masks of a few episodes."""
    agent = tropism.Agent(settings, env.observation_space, env.action_space)
    learner, rng = agent._core.learner, np.random.default_rng(0)
    seen = [read_observation(learner.problem, *env.reset(seed=i), None, None) for i in range(16)]
    fields = stack_observations(learner.problem.observations, [x.fields for x in seen])
    normalizer = learner.actor.normalizer
    normalizer = jax.jit(type(normalizer).update)(normalizer, fields, np.ones(16, bool), None)

    def scramble(path, x):
        name = jax.tree_util.keystr(path)
        is_weight = name.endswith((".weight", ".bias", ".options")) and "optimizer" not in name
        return rng.normal(0, spread, x.shape).astype("f") if is_weight else x

    state = jax.tree.map_with_path(scramble, learner.state)
    is_normalizer = lambda node: isinstance(node, type(normalizer))  # noqa: E731
    swap = lambda node: normalizer if is_normalizer(node) else node  # noqa: E731
    learner.state = jax.tree.map(swap, state, is_leaf=is_normalizer)
    learner.masked.update(seen[0].masked)
    return agent
