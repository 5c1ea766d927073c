"""The three drivers, given the same seed and the same environment, make the same agent."""

import numpy as np
import pytest

import tropism
from tests.support import SMALL, Tangle, arrays, assert_same_arrays, train
from tropism.envs.compiled import AsGymnasium

ENVS, LENGTH, ROLLOUTS = 3, 20, 3


def own_loop(settings, env, seed):
    agent = tropism.Agent(settings, env.observation_space, env.action_space, seed=seed, envs=ENVS)
    simulators = [AsGymnasium(env) for _ in range(ENVS)]
    seen = [simulator.reset() for simulator in simulators]
    order = np.random.default_rng(0)
    for _ in range(LENGTH * ROLLOUTS):
        actions = {i: agent.act(*seen[i], env=i) for i in order.permutation(ENVS)}
        for i in order.permutation(ENVS):
            result = simulators[i].step(actions[i])
            agent.observe(*result, env=i)
            seen[i] = simulators[i].reset() if result[2] or result[3] else (result[0], result[4])
    return agent


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_three_drivers_give_the_same_updates(recurrent):
    settings = tropism.PPO(
        network=SMALL.replace(recurrent=recurrent, recurrent_size=8),
        rollout_steps=LENGTH,
        chunk_length=8,
        minibatch_size=32,
        epochs=2,
        learning_rate=tropism.Linear(1e-2, 1e-3, 200),
    )
    steps = ENVS * LENGTH * ROLLOUTS
    compiled = train(Tangle(), settings, steps, envs=ENVS, seed=4)
    host = train(lambda: AsGymnasium(Tangle()), settings, steps, envs=ENVS, seed=4)
    own = own_loop(settings, Tangle(), seed=4)
    for agent in (host, own):
        assert (agent.steps, agent.updates) == (steps, ROLLOUTS)
        assert_same_arrays(agent, compiled, atol=1e-4, rtol=1e-4)
    assert host.metrics["return"] == pytest.approx(compiled.metrics["return"], rel=1e-4)

    other = arrays(train(Tangle(), settings, steps, envs=ENVS, seed=5))
    name = "actor/head/output/weight"
    assert abs(other[name] - arrays(compiled)[name]).max() > 1e-2
