"""Targets and exploration, against literal values."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import TWO, UNIT, Scripted, train
from tropism import DQN, SAC, TD3, Network
from tropism.algorithms.off_policy import Lesson, follow
from tropism.algorithms.sac import expected_value
from tropism.core.spaces import ActionSpace, Problem, Space
from tropism.core.trajectory import blank_trajectory
from tropism.replay.sample import Sample

BARE = Network(hidden=())
KEY = jax.random.key(0)


def fixed(head, outputs):
    """The head, made to give these outputs whatever it sees."""
    layer = jnp.zeros_like(head.output.weight), jnp.array(outputs, jnp.float32)
    return eqx.tree_at(lambda head: (head.output.weight, head.output.bias), head, layer)


def dqn_target(settings, trained, target, next_mask):
    """For the first of two steps that each earn 1, with the mask after the n-th."""
    problem = Problem(Space(UNIT), ActionSpace(TWO), 1)
    state = settings.replace(network=BARE, epsilon=0, replay_capacity=9).init(problem, KEY)
    masks = np.ones((3, 1, 2), bool)
    masks[settings.n_step] = next_mask
    rows = blank_trajectory(problem, (2, 1), 0, jnp)
    rows = rows.replace(
        reward=rows.reward + 1, valid=~rows.valid, mask=masks[:2], next_mask=masks[1:]
    )
    shape = {"burn_in": 0, "length": 1, "n_step": settings.n_step, "discount": 0.5}
    sample = Sample.at(state.replay.add(rows), jnp.array([0]), **shape)
    actor = state.networks.actor
    networks = dataclasses.replace(
        state.networks,
        actor=actor.with_parameters({**actor.parameters, "head": fixed(actor.head, trained)}),
        target={**actor.parameters, "head": fixed(actor.head, target)},
    )
    return settings.targets(networks, Lesson(sample, jnp.ones(1), jnp.array(1))).item()


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("n_step", "rewards"), [(1, 1.0), (2, 1.5)])
def test_a_target_never_uses_a_masked_action(double, n_step, rewards):
    settings, q = DQN(double=double, dueling=False, n_step=n_step), [0, 0, 100]
    assert dqn_target(settings, q, q, [1, 0]) == rewards
    assert dqn_target(settings, q, q, [1, 1]) == rewards + 100 * 0.5**n_step


@pytest.mark.parametrize(("double", "later"), [(True, 2), (False, 8)])
def test_double_chooses_by_the_trained_network(double, later):
    settings = DQN(double=double, dueling=False, n_step=1)
    assert dqn_target(settings, [0, 1, 0], [0, 2, 8], [1, 1]) == 1 + later / 2


def test_a_dueling_head_is_centred_before_the_mask_applies():
    q = [10, 0, 100]
    assert dqn_target(DQN(n_step=1), q, q, [1, 0]) == 1 + (10 - 50) / 2


def test_hard_and_soft_target_updates():
    def after(number, **settings):
        lesson = Lesson(None, None, jnp.array(number))
        return follow(DQN(**settings), jnp.array(1.0), jnp.array(5.0), lesson)

    assert after(7, target_rate=0.25) == 2
    assert [after(n, target_rate=1, target_every=3) for n in (2, 3, 4)] == [1, 5, 1]


def test_sacs_expectation_is_exact_over_legal_options_and_takes_the_lower_critic():
    problem = Problem(Space(UNIT), ActionSpace(spaces.Discrete(3)), 1)
    networks = SAC(network=BARE).init(problem, KEY).networks
    head = networks.critic.heads[0]
    heads = fixed(head, [5, 0, 4, -4]), fixed(head, [7, 0, 0, 0])
    critic = eqx.tree_at(lambda critic: critic.heads, networks.critic, heads)
    features = jnp.zeros((1, 1, 1))
    logits = fixed(networks.actor.head, np.log([3, 1, 50]))
    policy = logits(features, jnp.array([[[True, True, False]]]))
    value, entropies = expected_value(critic, features, policy, jnp.full((1, 1, 3), 0.5))
    assert value.item() == pytest.approx(5 + 4 / 4)
    np.testing.assert_allclose(entropies[0, 0], [0, 0.5623], atol=1e-4)


def explore(settings, action_space, steps=3000):
    """The actions of an untrained agent in its own loop."""
    agent = tropism.Agent(settings.replace(network=BARE, update_every=5000), UNIT, action_space)
    actions = []
    for _ in range(steps):
        actions.append(agent.act([0.0]))
        agent.observe([0.0], 0.0, False, False)
    return np.array(actions).reshape(steps, -1)[:, 0]


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_td3s_exploration_noise(noise, correlation):
    x = explore(TD3(noise=noise, warmup_steps=0), spaces.Box(0, 200, (1,)))
    assert x.mean() == pytest.approx(100, abs=2)
    assert x.std() == pytest.approx(10, rel=0.1)
    assert np.corrcoef(x[1:], x[:-1])[0, 1] == pytest.approx(correlation, abs=0.06)


def test_warm_up_is_uniform_over_the_bins_and_epsilon_follows_it():
    space = spaces.Box(10, 20, (1,))
    values, counts = np.unique(explore(DQN(bins=5, epsilon=0), space), return_counts=True)
    assert values.tolist() == [10, 12.5, 15, 17.5, 20]
    np.testing.assert_allclose(counts, 600, atol=70)
    _, counts = np.unique(
        explore(DQN(bins=5, epsilon=0.5, warmup_steps=0), space), return_counts=True
    )
    np.testing.assert_allclose(np.sort(counts), [300] * 4 + [1800], atol=80)


def test_a_budget_within_the_warm_up_is_pointed_out():
    with pytest.warns(tropism.TropismWarning, match="learned nothing yet"):
        assert train(Scripted(), DQN(network=BARE), 64).updates == 0


def test_ddpg_has_one_critic():
    problem = Problem(Space(UNIT), ActionSpace(UNIT), 1)
    states = (jax.eval_shape(lambda d=d: TD3(ddpg=d).init(problem, KEY)) for d in (True, False))
    assert [len(state.networks.critic.heads) for state in states] == [1, 2]


def test_a_truncated_episode_without_its_last_mask_is_pointed_out():
    def end(settings, terminated, **options):
        agent = tropism.Agent(settings, UNIT, TWO)
        agent.act([0.0], mask=[1, 0])
        agent.observe([0.0], 1.0, terminated, True, **options)

    with pytest.warns(tropism.TropismWarning, match="truncated without an action mask"):
        end(DQN(network=BARE), False)
    end(DQN(network=BARE), False, mask=[0, 1])  # Any warning would fail the test.
    end(DQN(network=BARE), True)
    end(tropism.PPO(network=BARE), False)
