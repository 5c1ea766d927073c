"""Sets and pointers with every algorithm and driver."""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.set_support import LARGEST, UNIT, Largest, Plant, scrambled_agent
from tests.support import arrays, assert_same_arrays, resume, train
from tropism.algorithms import CATALOG
from tropism.algorithms.common.off_policy import OffPolicy
from tropism.spaces import capacity

LONG = pytest.mark.slow, pytest.mark.long
WITH_SETS = [name for name in CATALOG if name != "valuegradient"]


def every(quick):
    return [pytest.param(name, marks=() if name in quick else LONG) for name in WITH_SETS]


class Shares(Plant):
    """The plant with continuous actions alone, for TD3."""

    action_space = spaces.Dict(share=Plant.action_space["share"], pace=UNIT)
    DECLARED = Plant.DECLARED.replace(pointers={"share": "jobs"})

    def _observe(self):
        return super()._observe()[0], {}

    def step(self, action):
        self.time += 1
        return self._observe()[0], float(action["pace"]), False, self.time == 5, {}


def plant_for(name, **network):
    env, kind = Shares() if name == "td3" else Plant(), CATALOG[name]
    own = {"dqn": {"bins": 3}, "vpg": {"longest_episode": 5}}.get(name, {})
    if issubclass(kind, OffPolicy):
        own |= {"warmup_steps": 20, "update_every": 20, "gradient_steps": 2, "batch_size": 16}
        own |= {"replay_capacity": 400, "sequence_length": 4, "burn_in": 1}
    else:
        own |= {"rollout_steps": 10, "epochs": 2}
    return env, kind(network=env.DECLARED.replace(**network), **own)


def shuffled(observation, info, rng):
    """Return the same state with each set in another order, and the orders by action part."""
    nodes, edges, links = observation["machines"]
    sizes = len(observation["jobs"]), len(nodes), len(links), 3
    jobs, machines, by_edge, crews = map(rng.permutation, sizes)
    graph = nodes[machines], edges[by_edge], np.argsort(machines)[links][by_edge]
    other = {
        **observation,
        "jobs": tuple(observation["jobs"][i] for i in jobs),
        "machines": spaces.GraphInstance(*graph),
        "speeds": observation["speeds"][crews],
        "busy": observation["busy"][crews],
    }
    rows = np.append(0, 1 + jobs)
    masks = {key: x[rows][:, machines] for key, x in info.get("action_mask", {}).items()}
    return other, {"action_mask": masks} if masks else {}, (jobs, rows, machines, crews)


def outputs(appraisal, jobs, rows, machines, crews):
    """Return all that an agent computes, with the items in these orders."""
    found = {"value": appraisal.value, "share": appraisal.action["share"][jobs]}
    for kind in ("probabilities", "q_values"):
        for name, x in getattr(appraisal, kind).items():
            order = {"job,machine": np.ix_(rows, machines), "wake": crews, "share": jobs}
            found[kind, name] = x[order.get(name.removeprefix("action."), ...)]
    return {name: x for name, x in found.items() if x is not None}


@pytest.mark.parametrize("name", every(quick=("ppo", "dqn", "sac")))
def test_neither_order_nor_padding_changes_an_output(name, monkeypatch):
    env, settings = plant_for(name, item_size=24)  # With few units, different items can tie.
    agent, rng, differences = scrambled_agent(settings, env), np.random.default_rng(0), []
    for seed in range(12):
        observation, info = env.reset(seed=seed)
        other, other_info, orders = shuffled(observation, info, rng)
        monkeypatch.setattr(capacity, "_SMALLEST", 16)
        expected = outputs(tropism.appraise(agent, observation, info), *orders)
        monkeypatch.setattr(capacity, "_SMALLEST", 32)
        actual = outputs(tropism.appraise(agent, other, other_info), *map(np.sort, orders))
        assert expected.keys() == actual.keys()
        for key, x in expected.items():
            np.testing.assert_allclose(actual[key], x, 1e-3, 1e-4, err_msg=str(key))
        # The control: the order of an ordered sequence, and a text, do matter.
        jobs = tuple({**job, "steps": job["steps"][::-1]} for job in observation["jobs"])
        changed = {**observation, "jobs": jobs, "note": observation["note"][::-1]}
        differences.append(tropism.appraise(agent, changed, info).value - expected["value"])
    assert np.abs(differences).max() > 1e-3


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo", "trpo", "dqn", "sac"])  # The others share their parts.
def test_padding_changes_no_update(name, monkeypatch):
    """That covers the statistics, the entropy and the dueling mean."""
    results = []
    for smallest in (32, 64):
        monkeypatch.setattr(capacity, "_SMALLEST", smallest)
        env, settings = plant_for(name)
        agent = train(type(env), settings.replace(optimizer="sgd"), 40, envs=2, eval_episodes=0)
        assert agent.updates
        results.append({k: x for k, x in arrays(agent).items() if "observation/" not in k})
    tolerance = 3e-2 if name == "trpo" else 1e-3  # Conjugate gradients amplify rounding.
    assert_same_arrays(*results, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize(
    "name", ["dqn", *(pytest.param(x, marks=LONG) for x in ("ppo", "vpg", "sac"))]
)
def test_with_memory_it_acts_legally_resumes_exactly_and_imitates(name, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_SMALLEST", 32)  # Then one program is compiled.
    env, settings = plant_for(name, recurrent="gru", recurrent_size=8)
    settings = settings.replace(learning_rate=1e-3, explore=name == "dqn", explore_weight=1.0)
    options = {"envs": 2, "eval_episodes": 0}
    whole = train(type(env), settings, 80, out=tmp_path / "whole", **options)
    train(type(env), settings, 40, out=tmp_path / "parts", **options)
    assert_same_arrays(whole, resume(tmp_path / "parts", env=type(env), steps=80))
    episodes = tropism.record(whole, env, episodes=4)
    tropism.imitate(whole, episodes, gradient_steps=4, progress=False)
    assert tropism.evaluate(whole, env, episodes=2).mean >= 0


class Growing(Largest):
    """Its sets grow with each episode, to 30 items."""

    def reset(self, *, seed=None, options=None):
        self.most = 6 if seed is not None else min(self.most + 1, 30)
        return super().reset(seed=seed)


@pytest.mark.slow
def test_a_replay_grows_with_the_sets_and_is_saved_whole(tmp_path):
    sizes = {"warmup_steps": 0, "update_every": 60, "gradient_steps": 1, "replay_capacity": 500}
    network = LARGEST.replace(item_layers=0)
    agent = tropism.Agent(tropism.DQN(network=network, **sizes), *spaces_of(env := Growing()))
    seen, observation = [], env.reset(seed=0)[0]
    for _ in range(120):
        seen.append(observation["sizes"])
        observation, *outcome = env.step(agent.act(observation))
        agent.observe(observation, *outcome)
        observation = env.reset()[0] if outcome[1] else observation
    agent.save(tmp_path / "agent", replay=True)
    slots = tropism.load(tmp_path / "agent")._core.learner.state.replay.slots
    rows = np.asarray(slots.observation["observation.sizes"])[np.asarray(slots.live)]
    assert rows.shape == (120, 32, 2)
    for stored, sizes in zip(rows, seen, strict=True):
        np.testing.assert_array_equal(stored[stored[:, 0] > 0, 1], sizes)


def spaces_of(env):
    return env.observation_space, env.action_space


def test_a_rollout_is_padded_for_its_own_items_alone(monkeypatch):
    agent = tropism.Agent(tropism.PPO(network=LARGEST, rollout_steps=2), *spaces_of(Largest))
    shapes = []
    learn = lambda batch, _: shapes.append(batch.observation["observation.sizes"].shape[2])  # noqa: E731
    monkeypatch.setattr(agent._core.learner, "learn", learn)
    for count in (3, 3, 40, 3, 9, 3):
        agent.act({"sizes": np.ones(count)})
        agent.observe({"sizes": []}, 0.0, True, False)
    assert shapes == [8, 48, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (tropism.PPO(), 6000),
        (tropism.DQN(gradient_steps=4), 6000),
        *(
            pytest.param(x, 6000, marks=LONG)
            for x in (tropism.SAC(gradient_steps=4), tropism.TRPO())
        ),
    ],
    ids=["ppo", "dqn", "sac", "trpo"],
)
def test_a_pointer_is_learned_and_holds_for_larger_sets(settings, steps):
    network = settings.network.replace(pointers=LARGEST.pointers, item_size=16, item_layers=1)
    agent = train(Largest, settings.replace(network=network), steps, eval_episodes=0)
    assert tropism.evaluate(agent, Largest(30)).mean > 2.7
    chance = tropism.random_policy(*spaces_of(Largest), network=LARGEST)
    assert tropism.evaluate(chance, Largest(30)).mean < 0.6


class OneStep(gym.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.draw(self.np_random)
        return self.state, {}

    def step(self, action):
        return self.state, float(self.pay(self.state, action)), True, False, {}


class Neighbour(OneStep):
    """Choose the node to which an edge of kind 1 leads from the marked node."""

    observation_space = spaces.Graph(spaces.Discrete(2), spaces.Discrete(2))
    action_space, pointers = spaces.Discrete(6), {"action": "observation"}

    def draw(self, rng):
        a, b, c, d, *_ = self.order = rng.permutation(rng.integers(4, 7))
        links, marked = np.array([(a, b), (a, c), (d, a), (c, d)]), np.arange(len(self.order)) == a
        return spaces.GraphInstance(marked.astype(int), np.array([1, 0, 1, 1]), links)

    def pay(self, state, action):
        return action == self.order[1]


class Matching(OneStep):
    """Choose a job and a machine of the same kind. Each job has one, so the two must agree."""

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Discrete(3)), machines=spaces.MultiDiscrete([3] * 3)
    )
    action_space, pointers = spaces.MultiDiscrete([4, 3]), {"action": ("jobs", "machines")}

    def draw(self, rng):
        return {"jobs": tuple(rng.integers(3, size=3)), "machines": rng.permutation(3)}

    def pay(self, state, action):
        return state["jobs"][action[0]] == state["machines"][action[1]]


class AboveTheMean(OneStep):
    """Flag each number that is above the mean of its set, by a bit or by a positive value."""

    observation_space, pointers = spaces.Sequence(UNIT, stack=True), {"action": "observation"}
    action_space = spaces.MultiBinary(6)

    def draw(self, rng):
        return rng.random() + rng.permutation([0, 0.3] * rng.integers(1, 4))

    def pay(self, state, action):
        return np.mean((action[: len(state)] > 0) == (state > state.mean()))


class SignedAboveTheMean(AboveTheMean):
    action_space = spaces.Box(-1, 1, (6,))

    def pay(self, state, action):
        return np.mean(action[: len(state)] * np.sign(state - state.mean()))


class Spelling(OneStep):
    """Say whether a word has "ab" in it, or else which alternative came with it."""

    observation_space = spaces.Tuple([spaces.Text(4, charset="abc"), spaces.OneOf([UNIT, UNIT])])
    action_space, pointers = spaces.Discrete(3), {}

    def draw(self, rng):
        word = "".join(rng.permutation(list("abc")))
        return word, (rng.integers(2), np.float32(0))

    def pay(self, state, action):
        return action == (2 if "ab" in state[0] else state[1][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Neighbour, tropism.PPO()),
        (Matching, tropism.PPO()),
        pytest.param(Matching, tropism.DQN(gradient_steps=4), marks=LONG),
        pytest.param(AboveTheMean, tropism.PPO(), marks=LONG),
        pytest.param(SignedAboveTheMean, tropism.PPO(), marks=LONG),
        pytest.param(SignedAboveTheMean, tropism.SAC(gradient_steps=4), marks=LONG),
        pytest.param(SignedAboveTheMean, tropism.TD3(gradient_steps=4), marks=LONG),
        pytest.param(Spelling, tropism.PPO(), marks=LONG),
    ],
    ids=lambda x: getattr(x, "__name__", type(x).__name__),
)
def test_each_kind_of_set_and_of_pointer_is_learned(env, settings):
    network = settings.network.replace(pointers=env.pointers, item_size=16, item_layers=1)
    agent = tropism.Agent(settings.replace(network=network), *spaces_of(env))
    chance = tropism.random_policy(*spaces_of(env), network=network)
    assert tropism.evaluate(chance, env).mean < 0.6
    assert tropism.evaluate(train(env, agent, 10_000, eval_episodes=0), env).mean > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("settings", [tropism.PPO(), tropism.DQN()], ids=["ppo", "dqn"])
def test_a_rule_is_imitated(settings):
    episodes = tropism.record(lambda x: x["sizes"].argmax(), Largest(12), episodes=100)
    network = settings.network.replace(pointers=LARGEST.pointers, item_size=8, item_layers=0)
    agent = tropism.Agent(settings.replace(network=network), *spaces_of(Largest))
    assert tropism.imitate(agent, episodes, gradient_steps=300, progress=False)["agreement"] > 0.9
    assert tropism.evaluate(agent, Largest(30)).mean > 2.5
    episodes[3]["actions"][1] = 39
    with pytest.raises(tropism.TropismError, match=r"episode 3, at step 1.*an item that is absent"):
        tropism.imitate(agent, episodes)


@pytest.mark.slow
def test_workers_and_vector_environments_collect_the_same_steps(tmp_path):
    network = LARGEST.replace(item_size=4, item_layers=0)
    settings = tropism.PPO(network=network, rollout_steps=3, learning_rate=1e-3, optimizer="sgd")
    options = {"envs": 2, "env_kwargs": {"most": 12}, "eval_episodes": 0}
    alone = train(Largest, settings, 60, **options)
    train(Largest, settings, 30, workers=2, out=tmp_path, **options)
    assert_same_arrays(alone, resume(tmp_path, env=Largest, steps=60), rtol=1e-4, atol=1e-6)
    vector = gym.vector.SyncVectorEnv([lambda: Largest(12)] * 2, autoreset_mode="SameStep")
    wrapped = train(gym.vector.VectorWrapper(vector), settings, 60, eval_episodes=0)
    assert_same_arrays(alone, wrapped, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_run_that_stops_within_a_rollout_resumes_exactly(tmp_path):
    class Interrupted(Largest):
        calls = 0

        def step(self, action):
            Interrupted.calls += 1
            if Interrupted.calls == stop:
                raise KeyboardInterrupt
            return super().step(action)

    network = LARGEST.replace(item_size=4, item_layers=0)
    settings = tropism.DQN(network=network, warmup_steps=10, update_every=40, gradient_steps=1)
    options = {"envs": 1, "env_kwargs": {"most": 20}, "eval_episodes": 0}
    stop = 0
    whole = train(Interrupted, settings, 120, out=tmp_path / "whole", **options)
    stop = Interrupted.calls + 62
    with pytest.raises(KeyboardInterrupt):
        train(Interrupted, settings, 120, out=tmp_path / "parts", **options)
    assert_same_arrays(whole, resume(tmp_path / "parts", env=Interrupted))


@dataclasses.dataclass(frozen=True)
class CompiledPairs:
    """Nine jobs as a Sequence, and two speeds. A mask of pairs rules the largest job out."""

    observation_space = spaces.Dict(jobs=spaces.Sequence(UNIT, stack=True))
    action_space = spaces.Tuple([spaces.Discrete(12), spaces.Discrete(2, start=1)])

    def reset(self, key):
        jobs = jax.random.uniform(key, (9,))
        mask = jnp.stack([jobs < jobs.max(), jobs < 2], 1)
        return (jobs, mask), {"jobs": jobs}, {"action_mask": mask}

    def step(self, state, action, key):
        (jobs, mask), (job, speed) = state, action
        legal = (job < 9) & mask[job, speed - 1]
        state, observation, info = self.reset(key)
        return state, observation, jnp.where(legal, jobs[job] / speed, jnp.nan), True, False, info


@pytest.mark.slow
def test_a_compiled_environment_has_sets_and_pairs():
    network = tropism.Network(pointers={"0": "jobs"}, joint=(0, 1), item_size=8, item_layers=1)
    settings = tropism.DQN(network=network, gradient_steps=4, replay_capacity=5000)
    agent = train(CompiledPairs(), settings, 6000, eval_episodes=0)
    assert tropism.evaluate(agent, CompiledPairs()).mean > 0.72  # The best mean is 0.8.


@pytest.mark.slow
@pytest.mark.long
def test_many_runs_share_a_compiled_environment_with_sets():
    network = tropism.Network(pointers={"0": "jobs"}, joint=(0, 1), item_size=4, item_layers=0)
    settings = tropism.DQN(network=network, warmup_steps=32, replay_capacity=500)
    agents = tropism.train_many(CompiledPairs(), settings, seeds=2, steps=128, progress=False)
    assert [agent.updates > 0 for agent in agents] == [True, True]


class Stops(gym.Env):
    """Has a goal to relabel, beside a set whose size varies."""

    observation_space = spaces.Dict(
        achieved_goal=UNIT, desired_goal=UNIT, stops=spaces.Sequence(UNIT, stack=True)
    )
    action_space = spaces.Discrete(2)

    def _observe(self):
        stops = np.ones(self.np_random.integers(14), np.float32)
        return {"achieved_goal": self.time / 4, "desired_goal": 0.5, "stops": stops}

    def compute_reward(self, achieved, desired, info):
        return float(achieved == desired)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), float(self.time == 2), False, self.time == 4, {}


@pytest.mark.slow
@pytest.mark.long
def test_goals_are_relabelled_beside_a_set():
    network = tropism.Network(item_size=4, item_layers=0)
    sizes = {"update_every": 6, "warmup_steps": 30, "replay_capacity": 200}
    settings = tropism.DQN(network=network, hindsight=1, **sizes)
    slots = train(Stops, settings, 60, envs=1, eval_episodes=0)._core.learner.state.replay.slots
    real, relabelled = (
        np.asarray(slots.observation["observation.stops"])[i, slots.live[i], :, 0].sum(-1)
        for i in (0, 1)
    )
    assert len(relabelled) > 50
    np.testing.assert_array_equal(relabelled, real[: len(relabelled)])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (tropism.PPO(network=tropism.SoftTree(depth=2)), "A tree cannot read the set"),
        (tropism.ValueGradient(), "not which items enter or leave"),
        (tropism.PPO(network=tropism.Network(encoder=lambda space, key: None)), "Your encoder"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(settings, reason):
    with pytest.raises(tropism.TropismError, match=reason):
        tropism.Agent(settings, Largest.observation_space, UNIT)
