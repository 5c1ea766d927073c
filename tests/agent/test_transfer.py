"""`transfer` keeps what still fits, by name."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.set_support import UNIT, Plant, scrambled_agent
from tests.support import arrays, assert_same_arrays, train
from tropism import Network

FIELDS = {"level": spaces.Box(0.0, 9.0, (3,)), "shift": spaces.Discrete(3)}
VALVE = spaces.Box(-2.0, 2.0, (2,))
ADDED = {
    "added": spaces.Box(1e5, 2e5, (2,)),
    "kind": spaces.Discrete(4),
    "photo": spaces.Box(0, 255, (8, 8), np.uint8),
    "queue": spaces.Sequence(UNIT, stack=True),
}


class Sampled(gym.Env):
    def __init__(self, fields=FIELDS, actions=VALVE):
        self.observation_space, self.action_space = spaces.Dict(fields), actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


def transfer(agent, env, **options):
    return tropism.transfer(agent, env, report=False, **options)


def trained(settings, env, spread=0.2):
    agent = scrambled_agent(settings, env, spread)
    agent._core.learner.updates = 1
    return agent


def assert_same_behaviour(old, new, env, fields=FIELDS, values=True):
    before, after = old.policy(), new.policy()
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        earlier = {name: observation[name] for name in fields}
        np.testing.assert_allclose(after(observation), before(earlier), atol=1e-5)
    if values:
        expected = tropism.appraise(old, earlier).value
        assert tropism.appraise(new, observation).value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(network=Network(recurrent="lstm")),
        tropism.DQN(bins=5),
        tropism.SAC(),
        *(
            pytest.param(x, marks=pytest.mark.long)
            for x in (
                tropism.TD3(),
                tropism.TRPO(network=Network(hidden=())),
                tropism.ValueGradient(),
                tropism.PPO(network=tropism.SoftTree(depth=2, linear_leaves=True)),
            )
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_with_added_fields_it_acts_and_values_as_before(settings):
    plain = isinstance(settings, tropism.ValueGradient) or hasattr(settings.network, "depth")
    added = {name: ADDED[name] for name in (["added", "kind"] if plain else ADDED)}
    old, env = trained(settings, Sampled()), Sampled(FIELDS | added)
    before = arrays(old)
    assert_same_behaviour(old, transfer(old, env), env)
    assert_same_arrays(before, old)


def test_a_field_added_to_items_and_a_larger_action_change_nothing():
    class Larger(Plant):
        job = spaces.Dict(**Plant.observation_space["jobs"].feature_space, extra=UNIT)
        added = {"jobs": spaces.Sequence(job), "queue": ADDED["queue"]}  # noqa: RUF012
        observation_space = spaces.Dict({**Plant.observation_space, **added})
        action_space = spaces.Dict({**Plant.action_space, "job": spaces.Discrete(99, start=-1)})

        def _observe(self):
            observation, info = super()._observe()
            jobs = [{**job, "extra": 0.7} for job in observation["jobs"]]
            return {**observation, "jobs": jobs, "queue": [0.1, 0.9]}, info

    old = trained(tropism.PPO(network=Plant.DECLARED), Plant())
    before, after = old.policy(), transfer(old, Larger).policy()
    for seed in range(2):
        observation, info = Plant().reset(seed=seed)
        action = after(*Larger().reset(seed=seed))
        for part, expected in before(observation, info).items():
            np.testing.assert_allclose(action[part], expected, atol=1e-5)


def test_a_removed_field_counts_as_its_mean_and_its_settings_go(capsys):
    old = trained(tropism.PPO(network=Network(missing={"level": -1})), Sampled())
    new = tropism.transfer(old, Sampled({"shift": spaces.Discrete(4, start=-1), "kind": UNIT}))
    mean = old._core.learner.actor.normalizer.numbers.tree().scaling.mean
    expected = old.policy()({"level": mean, "shift": 2})
    np.testing.assert_allclose(new.policy()({"shift": 2, "kind": 0.3}), expected, atol=1e-5)
    assert capsys.readouterr().out.splitlines() == [
        "Fields added: observation.kind",
        "Fields removed: observation.level",
        "Fields kept where they fit: observation.shift, from Discrete(3) to Discrete(4, start=-1)",
        "Actions kept: action",
        "Started anew: the optimisers",
    ]


def test_other_bounds_keep_the_action_in_its_units():
    old, env = (
        trained(tropism.PPO(initial_std=0.01), Sampled(), spread=0.1),
        Sampled(actions=spaces.Box(-4, 9, (2,))),
    )
    observation, new = env.reset()[0], transfer(old, env)
    before, after = (tropism.appraise(agent, observation) for agent in (old, new))
    assert abs(before.action).max() < 2
    np.testing.assert_allclose(after.action, before.action, atol=1e-5)
    np.testing.assert_allclose(after.std["action"], before.std["action"], rtol=1e-3)


def test_other_bounds_keep_a_critic_and_nearly_keep_a_squashed_policy():
    old, env = trained(tropism.SAC(), Sampled()), Sampled(actions=spaces.Box(-2.5, 3.5, (2,)))
    observation, new = env.reset()[0], transfer(old, env)
    np.testing.assert_allclose(new.policy()(observation), old.policy()(observation), atol=0.3)
    features = np.ones((1, 6), np.float32)
    before, after = (x._core.learner.state.networks.target for x in (old, new))
    expected = before(features, np.float32([[1.0, -1.5]]) / 2)
    np.testing.assert_allclose(after(features, (np.float32([[1, -1.5]]) - 0.5) / 3), expected, 1e-4)


@pytest.mark.parametrize("settings", [tropism.PPO(), tropism.DQN()], ids=["ppo", "dqn"])
def test_options_are_kept_by_value_and_parts_by_name(settings):
    old = trained(
        settings, Sampled(actions=spaces.Dict(gear=spaces.Discrete(4), z=spaces.Discrete(2)))
    )
    env = Sampled(
        actions=spaces.Dict(brake=spaces.MultiBinary(2), gear=spaces.Discrete(7, start=-2))
    )
    new, kind = transfer(old, env), "q_values" if old.algorithm.uses_replay else "probabilities"
    for seed in range(5):
        before, after = (tropism.appraise(x, env.reset(seed=seed)[0]) for x in (old, new))
        assert after.action["gear"] == before.action["gear"]
        scores = [getattr(x, kind)["action.gear"] for x in (before, after)]
        a, b = scores if kind == "q_values" else map(np.log, scores)
        assert np.ptp(a) > 0.1
        expected = np.concatenate([[a.mean()] * 2, a, [a.mean()]])
        np.testing.assert_allclose(b - b.mean(), expected - a.mean(), atol=1e-4)


def test_a_policy_for_sets_moves_to_more_items():
    def env(count):
        return Sampled({"jobs": spaces.Box(0, 1, (count, 2))}, spaces.Discrete(count))

    old = trained(tropism.PPO(network=Network(pointers={"action": "jobs"})), env(3))
    with pytest.raises(tropism.TropismError, match=r"tropism\.transfer"):
        tropism.evaluate(old, env(6))
    jobs = env(3).reset()[0]["jobs"]
    back = transfer(transfer(old, env(6)), env(3))
    before, after = (
        tropism.appraise(x, {"jobs": jobs}).probabilities["action"] for x in (old, back)
    )
    assert np.ptp(before) > 0.01
    np.testing.assert_array_equal(after, before)


JOBS = {"jobs": spaces.Box(0, 1, (5, 2)), "crews": spaces.Box(0, 1, (3, 2))}
FIVE, THREE = spaces.Discrete(5), spaces.Discrete(3)
POINTS = Network(pointers={"job": "jobs"}, item_size=16, item_layers=0)


class Unmasked(Sampled):
    def reset(self, *, seed=None, options=None):
        return {**super().reset(seed=seed)[0], "action_mask": np.ones((5, 3))}, {}


@pytest.mark.parametrize(
    ("network", "before", "after", "added"),
    [
        (  # A second pointer forms a pair.
            POINTS,
            Sampled({"jobs": JOBS["jobs"]}, spaces.Dict(job=FIVE)),
            Sampled(JOBS, spaces.Dict(job=FIVE, crew=THREE)),
            Network(pointers={"crew": "crews"}),
        ),
        (  # A mask of pairs appears.
            Network(),
            Sampled(JOBS, spaces.Dict(job=FIVE, crew=THREE)),
            Unmasked(JOBS, spaces.Dict(job=FIVE, crew=THREE)),
            None,
        ),
        (  # A MultiDiscrete gains an element that points.
            Network(),
            Sampled({"jobs": JOBS["jobs"]}, spaces.MultiDiscrete([5, 4])),
            Sampled(JOBS, spaces.MultiDiscrete([5, 4, 3])),
            Network(pointers={"2": "crews"}),
        ),
        (  # A text gains a character that sorts first.
            Network(item_size=8, item_layers=0),
            Sampled({"jobs": spaces.Text(5, charset="bcd")}, spaces.Dict(job=FIVE)),
            Sampled({"jobs": spaces.Text(5, charset=" bcd")}, spaces.Dict(job=FIVE)),
            None,
        ),
    ],
)
def test_a_choice_keeps_its_probabilities(network, before, after, added):
    old = trained(tropism.PPO(network=network), before)
    new, earlier = transfer(old, after, network=added), before.reset()[0]
    tables = [tropism.appraise(old, earlier), tropism.appraise(new, after.reset()[0] | earlier)]
    a, b = (next(x for x in t.probabilities.values() if 5 in x.shape) for t in tables)
    if isinstance(before.action_space, spaces.MultiDiscrete):
        a = a[0]
    assert np.ptp(a) > 0.001
    np.testing.assert_allclose(b.reshape(5, -1).sum(1), a, atol=1e-5)


def test_whatever_loses_its_weights_is_named(capsys):
    env = Sampled(JOBS, spaces.Dict(job=FIVE))
    with pytest.warns(
        tropism.TropismWarning, match=r"observation\.jobs, action\.job no longer fit"
    ):
        tropism.transfer(trained(tropism.PPO(), env), env, network=POINTS)
    assert "Actions started anew: action.job" in capsys.readouterr().out


def test_masks_are_required_as_the_changed_environment_gives_them():
    actions = spaces.Dict(job=FIVE, crew=THREE)
    masked = transfer(trained(tropism.PPO(), Sampled(JOBS, actions)), Unmasked(JOBS, actions))
    observation = Sampled(JOBS).reset()[0]
    with pytest.raises(tropism.TropismError, match=r"mask for action\.job,crew is missing"):
        masked.policy()(observation)
    assert transfer(masked, Sampled(JOBS, actions)).policy()(observation) in actions


def test_it_says_when_nothing_is_kept():
    with pytest.warns(tropism.TropismWarning, match="No field has kept its name"):
        transfer(trained(tropism.PPO(), Sampled()), Sampled({"other": UNIT}))


class Hinted(gym.Env):
    """Pays for repeating `first`, and in its changed form also for repeating a raw reading."""

    action_space = spaces.MultiBinary(2)

    def __init__(self, changed=False):
        second = {"second": spaces.Box(1e5, 2e5, ())} if changed else {}
        self.observation_space = spaces.Dict(first=spaces.Discrete(2), **second)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=2)
        fields = {"first": self.bits[0], "second": np.float32(1e5 + 10 * self.bits[1])}
        return {name: fields[name] for name in self.observation_space}, {}

    def step(self, action):
        return None, float((action == self.bits).mean()), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [tropism.PPO(), tropism.DQN(gradient_steps=4)], ids=["ppo", "dqn"]
)
def test_a_saved_agent_goes_on_to_learn_from_the_added_field(settings, tmp_path):
    train(Hinted, settings, 4000, eval_episodes=0).save(tmp_path / "old")
    transfer(tropism.load(tmp_path / "old"), Hinted(changed=True)).save(tmp_path / "new")
    new = tropism.load(tmp_path / "new")
    assert 0.65 < tropism.evaluate(new, Hinted(changed=True)).mean < 0.85
    train(lambda: Hinted(changed=True), new, 6000, eval_episodes=0)
    assert tropism.evaluate(new, Hinted(changed=True)).mean == 1
