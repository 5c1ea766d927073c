"""Small PettingZoo environments with known answers."""

import contextlib
import os

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.support import TWO, UNIT

TIC_TAC_TOE, RPS = "pettingzoo:classic/tictactoe-v3", "pettingzoo:classic/rps-v2"


class Crew(ParallelEnv):
    """Agents `a0`, `a1`, ... see `observe(i, t)` and get `pay(i, actions, t)`.

    Agent `i` is present from step `spans[i][0]` to before `spans[i][1]`, and then terminates. At
    `length` the episode ends with `ends`.
    """

    metadata = {}  # noqa: RUF012

    def __init__(
        self,
        count=2,
        observe=lambda i, t: np.array([10 * i + t], np.float32),
        pay=lambda i, actions, t: 1.0,
        inform=lambda i, t: {},
        length=3,
        ends=(False, True),
        spans=None,
        spaces_of=lambda i: (UNIT, TWO),
    ):
        self.possible_agents = [f"a{i}" for i in range(count)]
        self.observe, self.pay, self.inform, self.spaces_of = observe, pay, inform, spaces_of
        self.length, self.ends, self.spans = length, ends, spans or {}

    def observation_space(self, agent):
        return self.spaces_of(int(agent[1:]))[0]

    def action_space(self, agent):
        return self.spaces_of(int(agent[1:]))[1]

    def is_present(self, i):
        spans = self.spans.get(i, (0, np.inf))
        return any(a <= self.t < b for a, b in zip(spans[::2], spans[1::2], strict=True))

    def _present(self):
        return [name for i, name in enumerate(self.possible_agents) if self.is_present(i)]

    def _each(self, function, names):
        return {name: function(int(name[1:]), self.t) for name in names}

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else getattr(self, "rng", None)
        self.t, self.actions = 0, {}
        self.agents = self._present()
        return self._each(self.observe, self.agents), self._each(self.inform, self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        before, self.actions = self.agents, actions
        rewards = self._each(lambda i, t: self.pay(i, actions, t), before)
        self.t += 1
        present, over = self._present(), self.t == self.length
        names = [*dict.fromkeys([*before, *present])]
        terminated = {x: x not in present or (over and self.ends[0]) for x in names}
        truncated = dict.fromkeys(names, over and self.ends[1])
        self.agents = [] if over else present
        observations, infos = self._each(self.observe, names), self._each(self.inform, names)
        return observations, rewards, terminated, truncated, infos


class Noisy(Crew):
    """Each agent earns for matching a random cue. It has a state, masks, and an early leaver."""

    def __init__(self, fails_at=None, fault="raise", once=None, gain=1.0):
        space = spaces.Dict(cue=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
        super().__init__(3, self.look, self.earn, length=5, spans={2: (1, 3)})
        self.spaces_of = lambda i: (space, spaces.Discrete(3))
        self.inform = lambda i, t: {"cost": float(self.actions.get(f"a{i}", 0) == 1)}
        self.fails_at, self.fault, self.once, self.gain, self.steps = fails_at, fault, once, gain, 0
        self.cues = [0, 0, 0]

    def look(self, i, t):
        self.cues[i] = int(self.rng.integers(2))
        return {"cue": self.cues[i], "action_mask": np.array([1, 1, 0], np.int8)}

    def earn(self, i, actions, t):
        assert 2 not in actions.values()
        return self.gain * sum(x == self.cues[int(name[1:])] for name, x in actions.items())

    def state(self):
        return np.array([*self.cues[:2], self.t], np.float32)

    def step(self, actions):
        self.steps += 1
        if self.steps == self.fails_at:
            with contextlib.suppress(FileExistsError):
                if self.once is not None:
                    self.once.touch(exist_ok=False)
                if self.fault == "exit":
                    os._exit(3)
                raise OSError("The simulator failed.")
        return super().step(actions)


class Nim(AECEnv):
    """Two players take 1 to 3 stones in turn, and whoever takes the last wins.

    A player wins by leaving a multiple of 4. The mask is in `info`.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, stones=9, payoffs=(1, -1)):
        self.possible_agents, self.start, self.payoffs = ["first", "second"], stones, payoffs

    def observation_space(self, agent):
        return spaces.Discrete(self.start + 1)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def observe(self, agent):
        return self.stones

    def reset(self, seed=None, options=None):
        self.agents, self.stones, self.agent_selection = ["first", "second"], self.start, "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self._inform()

    def _inform(self):
        self.infos = {x: {"action_mask": np.arange(1, 4) <= self.stones} for x in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= self.stones
        self.stones -= int(action)
        if not self.stones:
            self.rewards = {x: self.payoffs[x != mover] for x in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        self._inform()
        return self._accumulate_rewards()


def nim_mask(stones):
    return {"action_mask": np.arange(1, 4) <= stones}
