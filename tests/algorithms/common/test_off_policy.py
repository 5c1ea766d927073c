"""Targets and exploration, against literal values."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, TWO, UNIT, Scripted, arrays, assert_same_arrays, train
from tropism import DQN, SAC, TD3, Network
from tropism.agent import update
from tropism.algorithms import sac
from tropism.algorithms.common.off_policy import (
    add_to_replay,
    learn_from_replay,
    with_reward_transform,
)
from tropism.algorithms.common.periodic_updates import polyak_update
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.sac import expected_value
from tropism.core.schedules import ScheduleTable
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

BARE = Network(hidden=())
KEY = jax.random.key(0)


def fixed(head, outputs):
    """The head, made to give these outputs whatever it sees."""
    layer = jnp.zeros_like(head.output.weight), jnp.array(outputs, jnp.float32)
    return eqx.tree_at(lambda head: (head.output.weight, head.output.bias), head, layer)


def as_batch(state, sample, number=1):
    """The sample with equal importance weights."""
    actor, critic = jnp.split(sample.slots.carry[0], [state.networks.actor.backbone.carry_size], -1)
    carries = {"actor": actor, "critic": critic}
    return ReplayBatch(sample, carries, jnp.ones(len(actor)), jnp.array(number))


def dqn_target(settings, trained, target, next_mask):
    """For the first of two steps that each earn 1, with the mask after the n-th."""
    problem = Problem(Space(UNIT), ActionSpace(TWO), 1)
    state = settings.replace(network=BARE, epsilon=0, replay_capacity=9).init(problem, KEY)
    masks = np.ones((3, 1, 2), bool)
    masks[settings.n_step] = next_mask
    rows = zero_trajectory(problem, (2, 1), 0, jnp)
    rows = rows.replace(
        reward=rows.reward + 1, valid=~rows.valid, mask=masks[:2], next_mask=masks[1:]
    )
    shape = {"burn_in": 0, "length": 1, "n_step": settings.n_step, "discount": 0.5}
    sample = SequenceSample.at(state.replay.add(rows), jnp.array([0]), **shape)
    actor = state.networks.actor
    networks = dataclasses.replace(
        state.networks,
        actor=actor.with_parameters({**actor.parameters, "head": fixed(actor.head, trained)}),
        target={**actor.parameters, "head": fixed(actor.head, target)},
    )
    return settings.td_targets(networks, as_batch(state, sample)).item()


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
        batch = ReplayBatch(None, None, None, jnp.array(number))
        return polyak_update(DQN(**settings), jnp.array(1.0), jnp.array(5.0), batch)

    assert after(7, target_rate=0.25) == 2
    assert [after(n, target_rate=1, target_every=3) for n in (2, 3, 4)] == [1, 5, 1]


def test_sacs_expectation_is_exact_over_legal_options_and_takes_the_lower_critic():
    problem = Problem(Space(UNIT), ActionSpace(spaces.Discrete(3)), 1)
    networks = SAC(network=BARE).resolve(problem).init(problem, KEY).networks
    head = networks.critic.heads[0]
    heads = fixed(head, [5, 0, 4, -4]), fixed(head, [7, 0, 0, 0])
    critic = eqx.tree_at(lambda critic: critic.heads, networks.critic, heads)
    features = jnp.zeros((1, 1, 1))
    logits = fixed(networks.actor.head, np.log([3, 1, 50]))
    policy = logits(features, jnp.array([[[True, True, False]]]))
    value, entropies = expected_value(critic, features, policy, jnp.full((1, 1, 3), 0.5))
    assert value.item() == pytest.approx(5 + 4 / 4)
    np.testing.assert_allclose(entropies[0, 0], [0, 0.5623], atol=1e-4)


@pytest.mark.parametrize(("barrier", "recovers"), [(sac._BARRIER, True), (0.0, False)])
@pytest.mark.parametrize(
    ("actions", "logits"), [(spaces.Discrete(2), [0, -30]), (spaces.MultiBinary(1), [-30])]
)
def test_sac_regains_an_option_that_it_had_ruled_out(
    monkeypatch, actions, logits, barrier, recovers
):
    """The critics value option 1 at 1 above option 0, but the policy's logit for it is -30."""
    monkeypatch.setattr(sac, "_BARRIER", barrier)
    settings = SAC(network=BARE, learning_rate=0.1, temperature_rate=0)
    settings, state, _ = filled(settings, actions, np.zeros(2))
    networks, batch = state.networks, batch_at(state, [0])
    heads = (fixed(networks.critic.heads[0], [0, 0, 1]),) * 2
    changes = heads, fixed(networks.actor.head, logits)
    networks = eqx.tree_at(lambda x: (x.critic.heads, x.actor.head), networks, changes)
    noise = jnp.full((1, 1, networks.actor.sample_noise_size), 0.5)

    def step(_, networks):
        return settings._actor_step(networks, batch, noise)[0]

    actor = jax.lax.fori_loop(0, 500, step, networks).actor
    assert actor.distribution(batch.sample.trajectory).mode().item() == recovers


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


def test_a_mask_that_only_act_was_given_reaches_the_target_of_an_aborted_episode():
    agent = tropism.Agent(DQN(network=BARE, replay_capacity=99), UNIT, TWO)
    agent.act([0.0], mask=[0, 1])
    agent.observe([0.0], 1.0, False, False)
    agent.act([0.0], mask=[1, 0])
    agent.abort_episode()
    agent.update()
    masks = agent._core.learner.state.replay.recent(1).next_mask
    assert masks.ravel().tolist() == [True, False]


def filled(settings, action_space, rewards, **changes):
    """A state whose replay holds one episode that shows its step count and earns the rewards."""
    problem, t = Problem(Space(UNIT), ActionSpace(action_space), 1), np.arange(len(rewards))
    plain = {"scale_rewards": False, "normalize_observations": False, "replay_capacity": 99}
    settings = ScheduleTable.of(settings.replace(**plain | changes).resolve(problem)).at(0)
    state = settings.init(problem, KEY)
    rows = zero_trajectory(problem, (len(t), 1), state.networks.actor.carry_size, jnp)
    seen, later = ({"observation": jnp.float32(x).reshape(-1, 1, 1) / 10} for x in (t, t + 1))
    rows = rows.replace(observation=seen, next_observation=later, valid=~rows.valid)
    rows = rows.replace(mask=~rows.mask, next_mask=~rows.mask, reward=jnp.float32(rewards)[:, None])
    return settings, add_to_replay(settings, state, rows), rows


def batch_at(state, index, number=1, burn_in=0, length=1):
    shape = {"burn_in": burn_in, "length": length, "n_step": 1, "discount": 0.0}
    sample = SequenceSample.at(state.replay, jnp.array(index), **shape)
    return as_batch(state, sample, number)


@pytest.mark.parametrize(("huber", "loss"), [(None, (0.5 + 50) / 2), (2, (0.5 + 2 * 9) / 2)])
def test_the_huber_loss(huber, loss):
    settings, state, _ = filled(DQN(network=BARE, huber=huber), TWO, [1, 10])
    actor = state.networks.actor
    actor = actor.with_parameters({**actor.parameters, "head": fixed(actor.head, [0, 0, 0])})
    networks = dataclasses.replace(state.networks, actor=actor)
    assert settings.gradient_step(networks, batch_at(state, [0, 1]), KEY)[1]["q_loss"] == loss


def test_errors_become_priorities_and_weights_undo_them(monkeypatch):
    """With errors of 1 and 9 and an exponent of a half, the second is drawn thrice as often."""
    options = {"priority_exponent": 0.5, "importance_exponent": 1, "batch_size": 4000}
    sizes = {"warmup_steps": 0, "update_every": 2, "gradient_steps": 1, "n_step": 1}
    settings, state, rows = filled(DQN(network=BARE, **options, **sizes), TWO, [1, 9])

    def step(self, networks, batch, key):
        reward = batch.sample.reward
        means = {"plain": reward.mean(), "q_value": batch.mean(reward) / batch.weight.mean()}
        return networks, means, -reward

    monkeypatch.setattr(DQN, "gradient_step", step)
    state, _ = learn_from_replay(settings, state, rows, KEY)
    np.testing.assert_allclose(state.replay.priorities[jnp.arange(2)], [1, 3], rtol=1e-3)
    _, means = learn_from_replay(settings, state, rows, KEY)
    np.testing.assert_allclose([means["plain"], means["q_value"]], [7, 5], atol=0.2)


def test_every_step_of_a_window_gets_its_own_priority(monkeypatch):
    memory = Network(hidden=(), recurrent="gru", recurrent_size=2)
    sizes = {"warmup_steps": 0, "update_every": 4, "gradient_steps": 1, "batch_size": 4}
    settings = DQN(network=memory, priority_exponent=1, sequence_length=4, n_step=1, **sizes)
    settings, state, rows = filled(settings, TWO, [2, 3, 4, 5])
    replay = state.replay.reprioritize(jnp.arange(4), jnp.float32([1, 1e-9, 1e-9, 1e-9]))
    state = dataclasses.replace(state, replay=replay)  # So the one window starts at the first step.
    monkeypatch.setattr(
        DQN, "gradient_step", lambda _, x, y, key: (x, {"loss": 0}, y.sample.reward)
    )
    state, _ = learn_from_replay(settings, state, rows, KEY)
    np.testing.assert_allclose(state.replay.priorities[jnp.arange(5)], [2, 3, 4, 5, 0], atol=2e-3)


@pytest.mark.parametrize(("index", "entropies"), [(0, 1 / 2 + 1 / 4 + 1 / 8), (3, 1 / 2 + 1 / 4)])
def test_an_n_step_soft_target_has_the_entropy_of_every_state_on_the_way(index, entropies):
    """The policy is uniform, and all values and rewards are 0. The replay ends after five steps."""
    settings = SAC(network=BARE, n_step=3, initial_temperature=2.0)
    settings, state, _ = filled(settings.replace(discount=0.5), TWO, np.zeros(5))
    critic = state.networks.critic
    critic = eqx.tree_at(lambda x: x.heads, critic, (fixed(critic.heads[0], [0, 0, 0]),) * 2)
    networks = dataclasses.replace(state.networks, critic=critic, target=critic)
    sample = SequenceSample.at(
        state.replay, jnp.array([index]), burn_in=0, length=1, n_step=3, discount=0.5
    )
    error = jax.jit(settings.gradient_step)(networks, as_batch(state, sample), KEY)[2]
    assert -error.item() == pytest.approx(2 * np.log(2) * entropies, rel=1e-5)


@pytest.mark.parametrize(
    "kind", [DQN(), DQN(dueling=False, network={"depth": 1}), SAC()], ids=["dqn", "tree", "sac"]
)
@pytest.mark.parametrize("later", [[0, 1000] * 4, [1000, 1001] * 4], ids=["unit", "offset"])
def test_values_stay_as_they_were_when_the_scale_of_the_rewards_moves(kind, later):
    settings, state, rows = filled(kind, TWO, [0, 1] * 4, scale_rewards=True)
    networks = jax.tree.map(lambda x: x + 0.1 if x.dtype == "f" else x, state.networks)
    state = dataclasses.replace(state, networks=networks, gradient_steps=jnp.array(1))
    _, other, _ = filled(kind, TWO, later, scale_rewards=True)
    moved = with_reward_transform(settings, state, other.rewards)
    before, after, unkept = (
        settings.values(x, rows).options["action"]
        for x in (state, moved, dataclasses.replace(state, rewards=other.rewards))
    )
    np.testing.assert_allclose(after, before, atol=0.05)
    assert abs(unkept - before).max() > 1


def test_burn_in_starts_from_the_critics_stored_carry_and_passes_no_gradient():
    memory = Network(hidden=(), recurrent="gru", recurrent_size=3)
    _, state, rows = filled(SAC(network=memory), UNIT, np.zeros(8))
    critic, normalizer = state.networks.critic, state.networks.actor.normalizer
    batch = batch_at(state, [5], burn_in=2, length=2)
    whole = critic.backbone.unroll_episodes(normalizer, rows)
    np.testing.assert_allclose(critic.features(batch, normalizer)[0], whole[5:7], atol=1e-6)

    def output(observation):
        changed = eqx.tree_at(lambda x: x.sample.slots.observation, batch, observation)
        return critic.features(changed, normalizer)[0][-1].sum()

    seen = batch.sample.slots.observation
    slope = jax.grad(output)(seen)["observation"].ravel()
    assert (slope != 0).tolist() == [False, False, True, True, False]
    assert output({"observation": seen["observation"].at[0].add(1)}) != output(seen)


def test_td3s_target_is_the_lower_critic_at_clipped_noise():
    """The critics are made a and a + 1, and the target policy plays 0."""
    settings, state, _ = filled(TD3(network=BARE, target_noise=100), UNIT, [0])
    head = state.networks.critic.heads[0]
    slope = eqx.tree_at(lambda head: head.output.weight, head, jnp.array([[0.0], [1.0]]))
    heads = tuple(eqx.tree_at(lambda h: h.output.bias, slope, jnp.full(1, b)) for b in (1.0, 0.0))
    networks = eqx.tree_at(lambda networks: networks.critic_target.heads, state.networks, heads)
    values = settings.target_value(networks, batch_at(state, [0] * 20), KEY)
    assert np.unique(values).tolist() == [-0.5, 0.5]


def test_td3_delays_its_policy_and_its_targets():
    settings, state, _ = filled(TD3(network=BARE, policy_delay=3), UNIT, [1])
    before = state.networks

    def moved(number):
        after = jax.jit(settings.gradient_step)(before, batch_at(state, [0], number), KEY)[0]
        names = "critic", "actor", "actor_target", "critic_target"
        return [not eqx.tree_equal(getattr(before, x), getattr(after, x)) for x in names]

    assert moved(2) == [True, False, False, False]
    assert moved(3) == [True, True, True, True]


@pytest.mark.slow
def test_sac_finds_the_best_mixed_action_at_its_target_entropies():
    """The best speed depends on the tool, and the best tool of all is masked."""
    actions = spaces.Dict(tool=spaces.Discrete(4), speed=spaces.Box(10, 20, ()))

    def pay(action, t):
        return [0, 1, 0, 9][action["tool"]] - (action["speed"] - 12 - 2 * action["tool"]) ** 2 / 25

    masks = {"action_mask": {"tool": [1, 1, 1, 0]}}
    env = Scripted(
        pay=pay, inform=lambda t: masks, length=1, ends=(True, False), action_space=actions
    )
    settings = SAC(network={"hidden": 32}, batch_size=64, warmup_steps=200, learning_rate=3e-3)
    agent = train(env, settings.replace(temperature_rate=0.02), 4096)
    best = agent.policy()([0.0], masks)
    assert (best["tool"], best["speed"]) == (1, pytest.approx(14, abs=0.5))
    assert agent.metrics["entropy"] == pytest.approx(-1 + 0.3 * np.log(3), abs=0.1)


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_1400_options_with_changing_masks_and_an_update_that_is_not_finite(kind, tmp_path):
    def mask(t):
        return {"action_mask": np.arange(1400) % 1400 ** (t % 2) == t % 2}

    env = Scripted(inform=mask, action_space=spaces.Discrete(1400))
    settings = kind(network=BARE, warmup_steps=0, replay_capacity=99, batch_size=8)
    agent = train(env, settings, 64)
    assert agent.updates == 2
    assert None not in agent.metrics.values()
    assert set(env.actions[1::3]) == {1}

    agent.save(tmp_path / "agent", replay=True)
    agent = tropism.load(tmp_path / "agent", algorithm=settings.replace(learning_rate=1e38))
    before = {name: x for name, x in arrays(agent).items() if not name.startswith("replay")}
    with pytest.warns(tropism.TropismWarning, match="skipped"):
        train(env, agent, 32)
    assert_same_arrays(before, {name: arrays(agent)[name] for name in before})
    assert all(np.isfinite(x).all() for x in arrays(agent).values())


def test_a_replay_survives_other_numbers_of_environments_and_other_capacities(tmp_path):
    settings = DQN(network=BARE, warmup_steps=999, replay_capacity=200)
    with pytest.warns(tropism.TropismWarning, match="learned nothing"):
        agent = train(Scripted, settings, 99, envs=3)
    agent._core.learner.updates = 1

    def held(agent):
        return int(agent._core.learner.state.replay.slots.live.sum())

    agent.envs = 99
    with pytest.raises(tropism.TropismError, match="replay_capacity=200 cannot hold"):
        agent.act([0.0])
    agent.envs = 1
    agent.act([0.0])
    agent.save(tmp_path / "agent", replay=True)
    assert held(tropism.load(tmp_path / "agent")) == 99
    for capacity, least, most in [(1000, 99, 99), (80, 55, 60)]:
        other = settings.replace(replay_capacity=capacity)
        assert least <= held(tropism.load(tmp_path / "agent", algorithm=other)) <= most


def test_learning_starts_although_other_simulators_idle():
    settings = DQN(network=BARE, replay_capacity=100, warmup_steps=40)
    agent = tropism.Agent(settings, UNIT, TWO, envs=4)
    for _ in range(60):
        agent.act([0.0])
        agent.observe([0.0], 1.0, False, False)
    assert agent.updates > 0


def test_a_dict_changes_only_the_named_fields_of_the_default_network():
    assert DQN(network={"recurrent": "gru"}).network == DQN().network.replace(recurrent="gru")
    assert DQN(replay_capacity="1M", warmup_steps="2k") == DQN(
        replay_capacity=10**6, warmup_steps=2000
    )


@pytest.mark.parametrize("kind", [tropism.DQN, pytest.param(tropism.SAC, marks=pytest.mark.slow)])
def test_an_update_copies_nothing_as_large_as_the_replay(kind):
    settings = kind(network=SMALL, replay_capacity=10**6, priority_exponent=0.6)
    learner = tropism.Agent(settings, UNIT, TWO)._core.learner
    rows = zero_trajectory(learner.problem, learner.rollout_shape, 0, np)
    arguments = *update.split_state(learner.state), learner.schedule_table, rows, learner.counters
    needs = update.try_update_in_place.lower(*arguments).compile().memory_analysis()
    assert needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes < 10**6
