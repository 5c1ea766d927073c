"""Stores samples of every kind of saved file, with the Tropism that is installed.

    python -m tests.samples.store tests/samples/release-N

Run it once for each released format. It uses public names alone, so it runs on any release.
"""

import contextlib
import json
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tropism

TINY = {"hidden": (4,)}
ON_POLICY = {"rollout_steps": 16, "epochs": 1}
OFF_POLICY = {"batch_size": 8, "replay_capacity": 120, "warmup_steps": 16, "update_every": 8}
AGENTS = {
    "ppo": tropism.PPO(network=TINY, **ON_POLICY),
    "ppo-lstm": tropism.PPO(
        network={**TINY, "recurrent": "lstm", "recurrent_size": 3}, **ON_POLICY
    ),
    "ppo-tree": tropism.PPO(network={**TINY, "depth": 2}, **ON_POLICY),
    "ppo-bounds": tropism.PPO(network=TINY, normalize_observations="bounds", **ON_POLICY),
    "a2c": tropism.A2C(network=TINY, **ON_POLICY),
    "vpg": tropism.VPG(network=TINY, longest_episode=8, **ON_POLICY),
    "trpo": tropism.TRPO(network=TINY, **ON_POLICY),
    "dqn": tropism.DQN(network=TINY, bins=3, **OFF_POLICY),
    "sac": tropism.SAC(network=TINY, **OFF_POLICY),
    "td3": tropism.TD3(network=TINY, **OFF_POLICY),
    "valuegradient": tropism.ValueGradient(
        network=TINY, model_hidden=(4,), models=2, model_lead=2, gradient_steps=4, **OFF_POLICY
    ),
}
STUDY = {"steps": 64, "test_seeds": 2, "eval_episodes": 2, "envs": 2, "processes": 1}


class Tank(gym.Env):
    """It has a float64 field, a constant, a number that barely varies, and a choice."""

    observation_space = spaces.Dict(
        level=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        gauges=spaces.Box(0, 400, (3,)),
        mode=spaces.Discrete(3),
    )
    action_space = spaces.Box(0, 4, (1,))

    def __init__(self, price=1.0, limits=(0, 1)):
        self.price, self.limits = price, limits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = 20 - self.price * abs(action[0] - self.level[0] + 48)
        observation = self.observe()
        ends = bool(self.level[1] > 0.9), self.time == 7
        return observation, float(reward), *ends, {"level": self.level[0], "full": self.time > 3}

    def observe(self):
        self.level = self.np_random.uniform((48, -1), (52, 1))
        gauges = np.float32([self.time, 300, 200 + 0.01 * self.np_random.random()])
        return {"level": self.level, "gauges": gauges, "mode": self.time % 3}


class Failing(Tank):
    """Raises at a step that is counted across all of its copies."""

    steps, fails_at = 0, None

    def step(self, action):
        Failing.steps += 1
        if Failing.steps == Failing.fails_at:
            raise OSError("stopped")
        return super().step(action)


def behaviour(agent):
    """The actions and the values along two episodes, and on readings unlike any in training."""
    env, policy, found = Tank(), agent.policy(), {"steps": agent.steps, "actions": [], "values": []}
    for seed, drift in enumerate([0.0, 0.5]):
        (observation, _), history = env.reset(seed=seed), []
        policy.reset()
        for _ in range(4):
            observation = {**observation, "gauges": observation["gauges"] + np.float32(drift)}
            found["actions"].append(float(policy(observation)[0]))
            found["values"].append(tropism.appraise(agent, observation, history=history).value)
            history.append(observation)
            observation = env.step(np.float32([2]))[0]
    return found


GAME = "pettingzoo:classic/tictactoe-v3"


def moves(team):
    """The games that a team plays against random play, by their lengths and results."""
    result = tropism.evaluate(team, GAME, episodes=20)
    return {"steps": team.steps, "games": [result.lengths.tolist(), result.returns.tolist()]}


def store_teams(root):
    """A run of self-play with a pool, and a team that holds one of its players as fixed."""
    options = {"envs": 2, "progress": False}
    players = tropism.train(GAME, AGENTS["ppo"], steps=5200, out=root / "self-play", **options)
    team = tropism.train(GAME, AGENTS["dqn"], steps=96, fixed={"player_1": players}, **options)
    team.save(root / "agents" / "team.safetensors", replay=True)
    return {"self-play": moves(players), "team": moves(team)}


def store(root):
    expected, quiet = {}, {"progress": False}
    for name, settings in AGENTS.items():
        agent = tropism.train(Tank, settings, steps=96, envs=2, **quiet)
        agent.save(root / "agents" / f"{name}.safetensors", replay=True)
        expected[name] = behaviour(agent)

    given = {"steps": 160, "envs": 2, "eval_every": 32, "eval_episodes": 2, **quiet}
    for name in ("ppo", "sac"):
        folder = root / f"stopped-{name}"
        kwargs = {"price": 2.0, "limits": (0, 2)} if name == "sac" else {"price": 2.0}
        run = partial(tropism.train, Failing, AGENTS[name], env_kwargs=kwargs, eval_env=Tank)
        Failing.steps, Failing.fails_at = 0, None
        run(**given)
        # This is amid a rollout and between two environments, whatever is played before training.
        Failing.steps, Failing.fails_at = 0, Failing.steps - 84
        with contextlib.suppress(OSError):
            run(out=folder, **given)
        expected[folder.name] = behaviour(tropism.load(folder))
    tropism.train(Tank, AGENTS["ppo"], out=root / "finished", **given)
    expected["finished"] = behaviour(tropism.load(root / "finished"))
    tropism.train("tropism/CartPole-v1", AGENTS["ppo"], out=root / "compiled", **given)

    tropism.tune("CartPole-v1", AGENTS["ppo"], trials=3, out=root / "study", **STUDY, **quiet)
    expected |= store_teams(root) if hasattr(tropism, "Team") else {}
    (root / "expected.json").write_text(json.dumps(expected) + "\n")
    for path in [*root.rglob(".lock"), *root.rglob("events.*"), *root.rglob("step-000000000000.*")]:
        path.unlink()
    shutil.rmtree(root / "__pycache__", ignore_errors=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", tropism.TropismWarning)
    store(Path(sys.argv[1]))
