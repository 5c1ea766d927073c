"""What is too large must be refused before it costs time or memory."""

import subprocess
import sys

import pytest

PROGRAM = """
import json, resource, sys
import gymnasium, numpy as np, safetensors.numpy, tropism
from gymnasium import spaces
from tropism import DQN, PPO, VPG, Agent, Network
from tropism.utils.settings_files import read_file
from tropism.storage import tensor_file
from pathlib import Path

UNIT, TWO, path = spaces.Box(0, 1, (100,)), spaces.Discrete(2), Path("agent")
Agent(PPO(network=Network(hidden=())), UNIT, TWO).save(path)
arrays, header = tensor_file.read_arrays(path)
import psutil
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))

def nested(levels, width):
    space = TWO
    for _ in range(levels):
        space = spaces.Tuple([space] * width)
    return space

def altered(**changes):
    tensor_file.write_arrays(path, arrays, {**header, **changes})
    tropism.load(path)

def written(name, data):
    Path(name).write_bytes(data)
    return Path(name)

huge = {"type": "Box", "shape": [10**6] * 2, "dtype": "float32", "low": 0, "high": 1}
deep = {"tropism": "[" * 10**6}
for case in sys.argv[1:]:
    try:
        eval(case)
        print("accepted")
    except tropism.TropismError as error:
        print(error)
"""

CASES = {
    "Agent(PPO(), nested(2000, 1), TWO)": "Levels of nesting in observation: 33",
    "Agent(PPO(), UNIT, nested(30, 2))": "Fields and groups in action",
    "Agent(PPO(), UNIT, spaces.Discrete(10**12))": "Numbers and options in action",
    "Agent(PPO(), spaces.MultiDiscrete([2**62] * 4), TWO)": "Numbers and options in observation",
    "Agent(DQN(replay_capacity=10**9), UNIT, TWO)": "Lower replay_capacity",
    "Agent(DQN(replay_capacity=10**13), UNIT, TWO)": "bytes of memory",
    "Agent(VPG(longest_episode=10**8), UNIT, TWO)": "Lower longest_episode",
    "Agent(PPO(network=Network(hidden=(10**6, 10**6))), UNIT, TWO)": "Lower network.hidden",
    "Agent(PPO(rollout_steps=10**9), UNIT, TWO)": "rollout_steps",
    "Agent(PPO(rollout_steps=10**5), UNIT, spaces.Discrete(10**5))": "for a rollout",
    "Agent(PPO(rollout_steps=10**5, network=Network(hidden=(10**5,))), UNIT, TWO)": "for a rollout",
    "Agent(DQN(batch_size=2**20, replay_capacity=99), spaces.Box(0, 1, (999,)), TWO)": "batch_size",
    "Agent(DQN(batch_size=2**20, network=Network(hidden=(10**4,))), UNIT, TWO)": "Lower batch_size",
    "tropism.train('tropism/CartPole-v1', PPO(), steps=1, envs=10**9)": "Lower envs",
    "tropism.train('CartPole-v1', PPO(), steps=1, envs=10**9)": "Environments on the host",
    "Network(hidden=(1,) * 10**5)": "at most 100",
    "DQN(n_step=10**6)": "less than or equal to 200",
    "altered(observation_space=huge)": "Numbers and options in the saved space",
    "altered(envs=10**12)": "bytes of memory",
    "tropism.load(written('x', (2**40).to_bytes(8, 'little') + b'{}'))": "not a Tropism file",
    "tropism.load(written('x', safetensors.numpy.save({}, deep)))": "not a Tropism file",
    "read_file(written('x.json', b' ' * 10**7))": "Is it a settings file",
    "read_file(written('x.json', b'[' * 10**5))": "not valid JSON",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
def test_each_limit_holds_under_caps_on_memory_and_time(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *CASES], cwd=tmp_path, text=True
    )
    for (case, message), line in zip(CASES.items(), output.splitlines(), strict=True):
        assert message in line, case
        assert len(line) < 500, case
