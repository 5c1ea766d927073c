"""A digest of each algorithm's state after a short seeded run: `python benchmarks/weights.py`.

A change that is meant to keep behaviour must print the same lines as the commit before it, on the
same machine. Each algorithm trains on a Gymnasium environment and on a compiled one, with XLA's
default settings.
"""

import hashlib
import sys
import tempfile
import warnings
from pathlib import Path

from safetensors.numpy import load_file

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from applied_tasks import Dispatch, Inventory, Thermostat

ON_POLICY = {"rollout_steps": 32}
OFF_POLICY = {"warmup_steps": 200, "replay_capacity": 5000}
CARTPOLE, PENDULUM = "tropism/CartPole-v1", "tropism/Pendulum-v1"
LSTM = tropism.Network(recurrent="lstm")

RUNS = [
    (tropism.PPO(network=LSTM, **ON_POLICY), Dispatch, CARTPOLE),
    (tropism.A2C(**ON_POLICY), Inventory, PENDULUM),
    (tropism.TRPO(**ON_POLICY), Dispatch, CARTPOLE),
    (tropism.VPG(), Inventory, CARTPOLE),
    (tropism.DQN(bins=5, **OFF_POLICY), Dispatch, CARTPOLE),
    (tropism.SAC(**OFF_POLICY), Dispatch, PENDULUM),
    (tropism.TD3(**OFF_POLICY), Thermostat, PENDULUM),
    (tropism.ValueGradient(gradient_steps=1, model_lead=20, **OFF_POLICY), Thermostat, PENDULUM),
]


def digest(agent):
    """Hash the names and values of all arrays in the agent's saved file."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent"))
        arrays = load_file(Path(folder, "agent"))
    content = b"".join(name.encode() + x.tobytes() for name, x in sorted(arrays.items()))
    return hashlib.sha256(content).hexdigest()[:16]


def main():
    warnings.simplefilter("ignore", tropism.TropismWarning)  # The runs are too short to learn.
    for settings, *envs in RUNS:
        for path, env in zip(("host", "compiled"), envs, strict=True):
            steps = 2048 if settings.rollout_length(4) >= 32 else 600
            options = {"envs": 4, "eval_episodes": 0, "progress": False}
            agent = tropism.train(env, settings, steps=steps, **options)
            print(type(settings).__name__, path, agent.updates, digest(agent), flush=True)


if __name__ == "__main__":
    main()
