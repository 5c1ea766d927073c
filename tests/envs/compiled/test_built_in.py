import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tropism
from tropism.envs.compiled import classic
from tropism.envs.compiled.base import AsGymnasium
from tropism.envs.factory import BUILT_IN

KEY = jax.random.key(0)
CONTROLLERS = {  # Each reaches the states that random actions do not: goals, walls, top speeds.
    "CartPole-v1": lambda x: int(x @ [0.1, 0.5, 10, 2] > 0),
    "Pendulum-v1": lambda x: np.array([np.copysign(2.5, x[2])], np.float32),
    "Acrobot-v1": lambda x: 2 * int(x[5] > 0),
    "MountainCar-v0": lambda x: 2 * int(x[1] >= 0),
}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_classics_match_gymnasium_step_for_step(name):
    ours, theirs = BUILT_IN[f"tropism/{name}"](), gym.make(name)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    step, endings = jax.jit(ours.step), set()
    theirs.action_space.seed(0)
    for episode in range(6):
        observation, _ = theirs.reset(seed=episode)
        time, ends = 0, (False, False)
        while not any(ends):
            # From Gymnasium's state each time, since float32 and float64 drift apart in chaos.
            state = classic.State(jnp.array(theirs.unwrapped.state, jnp.float32), time)
            action = CONTROLLERS[name](observation) if episode % 2 else theirs.action_space.sample()
            state, seen, earned, *flags, _ = step(state, action, KEY)
            observation, reward, *ends, _ = theirs.step(action)
            np.testing.assert_allclose(seen, observation, atol=1e-4, rtol=1e-4)
            np.testing.assert_allclose(earned, reward, atol=1e-4)
            assert [bool(flag) for flag in flags] == ends
            time = int(state.time)
        endings.add(tuple(ends))
    assert endings >= ({(False, True)} if name == "Pendulum-v1" else {(False, True), (True, False)})


@pytest.mark.parametrize("name", CONTROLLERS)
def test_classics_start_as_gymnasium_does(name):
    ours = jax.vmap(BUILT_IN[f"tropism/{name}"]().reset)(jax.random.split(KEY, 2000))[1]
    env = gym.make(name)
    theirs = np.array([env.reset(seed=seed)[0] for seed in range(2000)])
    for quantile in (0, 0.25, 1):
        gap = np.quantile(ours, quantile, 0) - np.quantile(theirs, quantile, 0)
        assert np.all(abs(gap) <= 0.05 * np.ptp(theirs, axis=0))


def test_catch_can_always_be_won_from_its_pixels():
    def chase(screen):
        ball, paddle = screen[:-1].max(0).argmax(), screen[-1].argmax()
        return 1 + np.sign(ball - paddle)

    result = tropism.evaluate(chase, "tropism/Catch-v0", episodes=50)
    assert (result.returns == 1).all()
    assert (result.lengths == 15).all()
    assert tropism.evaluate(lambda screen: 1, "tropism/Catch-v0", episodes=50).mean < -0.6
    env = AsGymnasium(BUILT_IN["tropism/Catch-v0"]())
    assert env.observation_space.contains(env.reset(seed=0)[0])
