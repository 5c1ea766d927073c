"""JAX's 64-bit mode, which a simulator may need, changes no type in what Tropism learns."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import gymnasium, jax, numpy as np, tropism

assert jax.numpy.zeros(1).dtype == np.float64
network, quiet = tropism.Network(hidden=[4]), {"progress": False, "eval_episodes": 0}
settings = tropism.PPO(network=network, rollout_steps=8, epochs=1)
agent = tropism.train("tropism/CartPole-v1", settings, steps=100, out="run", **quiet)
assert tropism.load("run").updates == agent.updates > 0
agent.policy().export("policy.onnx")

env, settings = gymnasium.make("CartPole-v1"), tropism.DQN(network=network, warmup_steps=8)
agent = tropism.Agent(settings, env.observation_space, env.action_space)
episodes = tropism.record(lambda observation: 0, env, episodes=10)
tropism.imitate(agent, episodes, gradient_steps=4, progress=False)
tropism.train(env, agent, steps=64, **quiet).save("agent")
assert tropism.load("agent").updates == agent.updates > 0

x = np.linspace(0, 1, 20)
assert tropism.fit(network, x, x, epochs=1).predict(x).shape == (20,)
assert jax.numpy.zeros(1).dtype == np.float64
"""


@pytest.mark.slow
@pytest.mark.long
def test_agents_and_models_train_and_load(tmp_path):
    variables = {**os.environ, "JAX_ENABLE_X64": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "error::FutureWarning", "-c", PROGRAM]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
