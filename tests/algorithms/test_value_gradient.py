import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import UNIT, train
from tropism.algorithms.common.imagination import ImaginedRollout
from tropism.nn.distributions import Gaussian
from tropism.nn.dynamics import beta_nll


def test_imagined_returns():
    settings = tropism.ValueGradient(discount=0.5, trace_decay=0.75)
    reward, ends, values = (jnp.array(x)[:, None] for x in ([1.0, 2], [0.2, 0.5], [9.0, 4, 8]))
    returns, reached = settings.lambda_returns(
        ImaginedRollout({}, reward, ends, ends, jnp.array([3.0])), values
    )
    # 2 + 0.25 * 8, and then 1 + 0.4 * (0.25 * 4 + 0.75 * 4).
    np.testing.assert_allclose(returns[:, 0], [2.6, 4], 1e-6)
    np.testing.assert_allclose(reached[:, 0], [3, 1.2], 1e-6)


def test_the_models_loss_is_least_at_the_mean_and_deviation():
    happened = jnp.array([[1.0], [5.0]])

    def slope(mean, std):
        def loss(x):
            return beta_nll(Gaussian(x[:1], x[1:]), happened).mean()

        return jax.grad(loss)(jnp.array([mean, np.log(std - 0.01)]))

    np.testing.assert_allclose(slope(3.0, 2.0), 0, atol=1e-5)
    assert slope(4.0, 2.0)[0] == pytest.approx(0.5)  # The error over the deviation, not its square.


class Drift(gym.Env):
    """x' = x + a + noise, at a cost of x squared. The action pays only through the model."""

    observation_space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (1,)), side=spaces.Discrete(2))
    action_space = UNIT

    def __init__(self, noise):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1, 1), 0
        return {"x": self.x, "side": 0}, {}

    def step(self, action):
        reward, self.t = -(self.x[0] ** 2), self.t + 1
        self.x = self.x + action + self.np_random.normal(0, self.noise)
        return {"x": self.x, "side": self.t % 2}, reward, False, self.t == 4, {}


@pytest.mark.slow
@pytest.mark.long
def test_it_steers_through_its_model_and_reports_the_error_on_fresh_steps():
    settings = tropism.ValueGradient(discount=0.9, horizon=3, gradient_steps=10, prior_weight=0.1)
    errors = []
    for noise in (0.0, 0.3):
        agent = train(Drift(noise), settings, 2000)
        for x in (-0.5, 0.5):
            assert agent.policy()({"x": [x], "side": 0})[0] == pytest.approx(-x, abs=0.15)
        errors.append(agent.metrics["model_error"])
    assert errors[0] < 0.1 < 0.25 < errors[1]


def test_an_image_is_refused_by_name():
    seen = spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 3), np.uint8))
    with pytest.raises(tropism.TropismError, match=r"observation\.camera is an image"):
        tropism.Agent(tropism.ValueGradient(), seen, UNIT)
