"""`limits`, on a problem whose best policy within a limit is known."""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, TWO, UNIT, Scripted, assert_same_runs, resume, train
from tropism import TropismError, TropismWarning
from tropism.core.pytrees import map_nodes
from tropism.data.trajectory import zero_trajectory
from tropism.envs.host import EnvList
from tropism.metrics.significance import summarize
from tropism.policy.multipliers import Multipliers
from tropism.spaces.costs import read_costs
from tropism.training.config import RunConfig
from tropism.training.limit_checks import Measured, choose, no_progress_warning
from tropism.training.limited import LimitedSelector

LENGTH, LIMITS = 10, {"fuel": 3.0}
TINY = tropism.PPO(network=SMALL, rollout_steps=100, epochs=2, limits=LIMITS)
UNMET = pytest.mark.filterwarnings("ignore:The limit of")


class Offers(gym.Env):
    """Ten offers, each worth 0 to 1. Taking one uses a unit of fuel.

    With 3 units on average, it is best to take those above 0.7. That earns 2.55, at a price of 0.7.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), TWO

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.offers = 0, self.np_random.random((LENGTH + 1, 1), np.float32)
        return self.offers[0], {}

    def step(self, action):
        reward, self.t = action * self.offers[self.t, 0], self.t + 1
        info = {"fuel": action * self.scale, "alarms": {"large": bool(reward > 0.9)}}
        return self.offers[self.t], reward, self.t == LENGTH, False, info


class CompiledOffers:
    observation_space, action_space = Offers.observation_space, TWO

    def reset(self, key):
        offer = jax.random.uniform(key, (1,))
        return (0, offer), offer, {}

    def step(self, state, action, key):
        (t, offer), following = state, jax.random.uniform(key, (1,))
        ends = t + 1 == LENGTH, False
        return (t + 1, following), following, action * offer[0], *ends, {"fuel": action}


def exact(agent):
    """The policy's mean return, fuel, and large offers taken."""
    offers, policy = (np.arange(400) + 0.5) / 400, agent.policy()
    taken = np.array([policy([x]) for x in offers])
    return [LENGTH * np.mean(taken * x) for x in (offers, 1, offers > 0.9)]


@pytest.mark.slow
@UNMET
@pytest.mark.parametrize(
    ("env", "algorithm", "steps", "scale"),
    [
        (CompiledOffers(), tropism.PPO, 200_000, 1),
        (Offers, tropism.PPO, 100_000, 1e-3),
        (Offers, tropism.DQN, 40_000, 1e3),
    ],
)
def test_the_policy_is_the_best_within_the_limit(env, algorithm, steps, scale):
    settings = algorithm(network=SMALL, limits={"fuel": 3 * scale})
    agent = train(env, settings, steps, env_kwargs={"scale": scale} if scale != 1 else None)
    total, fuel, _ = exact(agent)
    assert total > 0.9 * 2.55
    assert fuel < 1.05 * 3
    assert agent.prices["fuel"] * scale == pytest.approx(0.7, abs=0.15)


@pytest.mark.slow
def test_a_limit_that_does_not_bind_has_no_price():
    agent = train(CompiledOffers(), tropism.PPO(network=SMALL, limits={"fuel": 11}), 50_000)
    assert exact(agent)[1] > 8
    assert agent.prices == {"fuel": 0}


@pytest.mark.slow
@UNMET
def test_several_limits_hold_at_once_and_one_may_be_on_a_nested_flag():
    settings = tropism.PPO(limits={"fuel": 3, "alarms.large": 0.3})
    total, fuel, large = exact(train(Offers, settings, 150_000))
    assert fuel < 3.2
    assert large < 0.4  # Without that limit it is 1.
    assert total > 1.9  # The best is 2.31.


@pytest.mark.slow
def test_a_limit_that_only_chance_can_use_well_is_said():
    class Blind(Offers):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.offers[:] = 0.5
            return self.offers[0], {}

    with pytest.warns(TropismWarning, match="no good deterministic policy within the limits"):
        agent = train(Blind, tropism.PPO(network=SMALL, limits=LIMITS), 30_000)
    assert tropism.evaluate(agent, Blind, episodes=2).sums["fuel"].mean() == 0


@pytest.mark.parametrize(("sampled", "expected"), [(0.5, 4), (0.06, 5)])
def test_a_price_falls_if_only_exploration_breaks_the_limit(sampled, expected):
    core, limits = (
        tropism.Agent(TINY.replace(limits={"trip": 0.05}), UNIT, TWO)._core,
        {"trip": 0.05},
    )
    changes = {"integral": np.float32([5]), "spread": np.float32([0.3])}
    core.learner.state = map_nodes(
        Multipliers, lambda x: dataclasses.replace(x, **changes), core.learner.state
    )
    selector = LimitedSelector(
        core, EnvList([Offers()]), RunConfig(None, None, 1, eval_episodes=0), None, has_folder=False
    )
    selector._average = None, None, np.array([sampled])
    selector._shift_targets(Measured(core.learner, limits, [0.0] * 10, np.zeros((10, 1))))
    assert core.learner.actor.multipliers.integral == expected


def test_a_reward_that_is_never_met_is_said():
    with pytest.warns(TropismWarning, match="No reward was met"):
        train(lambda: Scripted(pay=lambda *_: 0.0, inform=lambda t: {"fuel": 0}), TINY, 5000)


@pytest.mark.parametrize(
    ("total", "fuel", "limit", "warns"),
    [(1, 1, 3, True), (3, 1, 3, False), (1, 2.9, 3, False), (1, 0, 0, False), (0, 0, 0, True)],
)
def test_a_poor_return_is_said_unless_a_limit_explains_it(total, fuel, limit, warns):
    chosen = Measured(None, {"fuel": limit}, [total] * 10, np.full((10, 1), fuel))
    assert bool(no_progress_warning(chosen, summarize([1.0, 3.0] * 10))) == warns


@pytest.mark.slow
def test_a_policy_that_keeps_a_limit_by_giving_up_is_said():
    class Gamble(Offers):
        """Only taking all of the first five offers pays, and the limit allows none."""

        def step(self, action):
            observation, _, *ends, info = super().step(action)
            self.taken = action + (self.taken if self.t > 1 else 0)
            return observation, float(self.t == self.taken == 5), *ends, info

    with pytest.warns(TropismWarning, match="earns no more than random play"):
        agent = train(Gamble, tropism.PPO(network=SMALL, limits={"fuel": 0}), 30_000)
    assert not tropism.evaluate(agent, Gamble, episodes=10).returns.any()


def test_a_limit_that_cannot_be_met_is_said_with_the_nearest_cost():
    def make():
        return Scripted(inform=lambda t: {"fuel": 2.0})

    with pytest.warns(TropismWarning, match=r"limit of 3 on fuel was not met.* came is 6 "):
        agent = train(make, TINY, 3000)
    assert agent.metrics["cost/fuel"] == 6
    assert agent.metrics["price/fuel"] > 0


@pytest.mark.parametrize("env", [Offers, CompiledOffers()])
def test_a_name_that_never_appears_is_an_error(env):
    with pytest.raises(TropismError, match=r"'feul', which has not appeared.*Did you mean 'fuel'"):
        train(env, TINY.replace(limits={"feul": 1}), 100_000)


@UNMET
@pytest.mark.parametrize(
    ("env", "settings"),
    [(Offers, TINY), (CompiledOffers(), tropism.DQN(network=SMALL, limits=LIMITS))],
)
def test_a_stopped_run_resumes_exactly(env, settings, tmp_path):
    whole = train(env, settings, 9000, envs=2, out=tmp_path / "whole")
    train(env, settings, 9000, envs=2, out=tmp_path / "run", callback=lambda x: x["steps"] > 6000)
    assert resume(tmp_path / "run", env=env).prices == whole.prices
    assert_same_runs(tmp_path / "run", tmp_path / "whole")
    assert exact(tropism.load(tmp_path / "run")) == exact(whole)


@UNMET
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        *((kind(), {}) for kind in (tropism.A2C, tropism.VPG, tropism.TRPO, tropism.SAC)),
        *((kind(), {}) for kind in (tropism.TD3, tropism.ValueGradient)),
        pytest.param(tropism.PPO(), {"workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_every_algorithm_charges_for_a_cost(settings, options):
    def make():
        return Scripted(inform=lambda t: {"fuel": 2.0}, action_space=UNIT)

    settings = settings.replace(network=SMALL, limits=LIMITS)
    agent = train(make, settings, 2100, envs=2, eval_episodes=0, **options)
    assert agent.metrics["cost/fuel"] == 6
    assert agent.prices["fuel"] > 0


def test_the_price_follows_the_formula():
    problem = tropism.Agent(TINY, UNIT, TWO)._core.learner.problem
    steps = zero_trajectory(problem, (4, 1), 0, np)
    steps.valid[:] = steps.first[::2] = steps.terminated[1::2] = True
    steps.reward[:, 0], steps.cost[:, 0, 0] = [1, 3, 1, 3], [2, 4, 2, 4]
    result = Multipliers.initial(1, 1).update(jax.tree.map(jnp.asarray, steps), LIMITS)
    # Two episodes of 2 steps cost 6, so each has an error of 1. The period is 4001 / 2 episodes.
    assert result.cost == 6
    assert result.price == pytest.approx(np.sinh(2 / 2000.5 + 0.2), rel=1e-3)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((5, 2.9), (9, 3.5), "averaged"),
        ((5, 2.9), (9, 2.0), "last"),
        ((9, 3.5), (5, 2.0), "last"),
        ((9, 3.5), (20, 4.0), "averaged"),
        ((9, 3.0015), (5, 2.0), "averaged"),  # The excess is 1.4 standard errors.
        ((9, 3.0015), (9, 2.0), "last"),
    ],
)
def test_the_best_policy_within_the_limit_is_chosen(first, second, expected):
    def measure(name, count):
        total, cost = {"averaged": first, "last": second}[name]
        noise = np.random.default_rng(len(name)).normal(0, 0.01, (count, 1))
        noise -= noise.mean()
        return Measured(name, LIMITS, list(total + noise[:, 0]), cost + noise)

    assert choose({x: x for x in ("averaged", "last")}, measure, 100)[0].learner == expected


def test_costs_are_read_as_simulators_give_them():
    info = {"a": np.float32([2]), "b": True, "c": {"d": 3}, "e.f": np.int64(4)}
    assert read_costs(info, ["a", "b", "c.d", "e.f", "g"]) == [2, 1, 3, 4, None]
    for bad in (np.nan, "high", [1.0, 2.0]):
        with pytest.raises(TropismError, match=r"info\['a'\]"):
            read_costs({"a": bad}, ["a"])


@pytest.mark.parametrize(("curve", "expected"), [(1.0, 0.25), (3.0, 1.0)])
def test_weights_between_two_policies_are_used_if_they_keep_the_limit(curve, expected):
    def measure(share, count):
        cost = np.full((count, 1), 3.5 - 2 * share**curve)
        return Measured(share, LIMITS, [9 - 4 * share] * count, cost)

    chosen, _ = choose({"averaged": 0.0, "earlier": 1.0}, measure, 100, lambda a, b, x: x)
    assert chosen.learner == expected
