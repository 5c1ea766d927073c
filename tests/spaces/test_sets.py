"""How sets, graphs, text and alternatives are read, and how pointers and pairs are masked."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tropism
from tests.set_support import LARGEST, UNIT, Largest, Plant
from tests.support import train
from tropism import Network, TropismError
from tropism.data.episodes import read_episodes
from tropism.spaces import capacity, masks
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.spaces.validation import read_observation
from tropism.storage.datasets import open_episodes

JOB = spaces.Dict(size=spaces.Box(0, 9, (2,)), kind=spaces.Discrete(3, start=1))
JOBS = spaces.Dict(jobs=spaces.Sequence(UNIT), machines=spaces.Sequence(UNIT))
THREE = spaces.Discrete(3)


def problem_for(observations, actions, **settings):
    network = Network(**settings)
    return network.read(Problem(Space(observations), ActionSpace(actions), 1))


def rows(space, value, **settings):
    return [x.tolist() for x in Space(space, **settings).read(value)]


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        ({"size": np.float32([1, 2]), "kind": 3}, {"size": np.float32([3, 4]), "kind": 1}),
        [{"kind": 3.0, "size": [1, 2]}, {"size": (3, 4), "kind": np.int8(1)}],
        {"size": np.array([[1, 2], [3, 4]]), "kind": np.array([3, 1])},
        pd.DataFrame({"size": [[1, 2], [3, 4]], "kind": [3, 1]}, index=[7, 5]),
    ],
    ids=["tuple", "loose", "stacked", "data frame"],
)
def test_items_read_the_same_in_any_form(value, stack):
    space = Space(spaces.Sequence(JOB, stack=stack))
    (table,) = space.tables.values()
    fields = table.unpack(space.fields(space.read(value))).fields
    assert fields["observation.size"].tolist() == [[1, 2], [3, 4]]
    assert fields["observation.kind"].tolist() == [2, 0]


@pytest.mark.parametrize(
    "empty", [(), [], np.zeros(0), {"size": [], "kind": []}, {}, pd.DataFrame([])]
)
def test_a_sequence_may_be_empty(empty):
    assert Space(spaces.Sequence(JOB)).read(empty)[0].shape == (0, 4)


def test_a_square_table_is_not_transposed():
    pairs, expected = (
        spaces.Sequence(spaces.Tuple([UNIT, UNIT]), stack=True),
        [[[1, 1, 2], [1, 3, 4]]],
    )
    frame = pd.DataFrame([[1, 2], [3, 4]])
    assert rows(pairs, [(1, 2), (3, 4)]) == rows(pairs, ([1, 3], [2, 4])) == expected
    assert rows(pairs, frame) == rows(spaces.Sequence(spaces.Box(0, 9, (2,))), frame) == expected
    assert rows(spaces.Sequence(UNIT), frame[[0]]) == [[[1, 1], [1, 3]]]


def test_a_mask_that_may_be_parts_or_pairs_is_refused():
    problem = problem_for(
        JOBS, spaces.MultiDiscrete([3, 3]), pointers={"action": ("jobs", "machines")}
    )
    with pytest.raises(TropismError, match="Give a tuple for the parts"):
        legal(problem, [[1, 0, 0], [0, 1, 1]], machines=3)
    assert legal(problem, ([1, 0, 0], [0, 1, 1]), machines=3) == [0, 1, 1, 0, 0, 0, 0, 0, 0]


def test_a_recording_holds_a_pair_beside_another_mask(tmp_path):
    class Masked(Diagonal):
        action_space = spaces.MultiDiscrete([3, 2, 2])

        def reset(self, *, seed=None, options=None):
            return {"x": 0.0}, {"action_mask": {"0,1": self.PAIRS, 2: [0, 1]}}

        def step(self, action):
            return {"x": 0.0}, 0.0, True, False, {}

    network = Network(joint=(0, 1))
    tropism.record(
        lambda _: [2, 1, 1], Masked(), episodes=1, out=tmp_path / "data", network=network
    )
    problem = problem_for(Masked.observation_space, Masked.action_space, joint=(0, 1))
    steps = read_episodes(problem, open_episodes(tmp_path / "data"), scaled=True, masked=()).steps
    assert (steps.action.tolist(), steps.mask.tolist()) == ([[5, 1]], [[1, 0, 0, 0, 0, 1, 0, 1]])


def test_the_rows_of_each_kind():
    graph = spaces.Graph(UNIT, THREE)
    value = spaces.GraphInstance([0.5, 0.25], [2], [[1, 0]])
    assert rows(graph, value) == [[[1, 0.5], [1, 0.25]], [[1, 1, 0, 2]]]
    assert rows(graph, {"nodes": [0.5]}) == [[[1, 0.5]], []]
    assert rows(spaces.Graph(UNIT, None), ([0, 1], None, [[0, 1]]))[1] == [[1, 0, 1]]
    assert rows(spaces.Text(3, charset="cab"), "ca") == [[[1, 2], [1, 0]]]
    assert rows(spaces.OneOf([THREE, UNIT]), (1, 0.5)) == [[], [[1, 0.5]]]
    # Inner items name their owner, and the links of later graphs move with their nodes.
    nested = spaces.Sequence(spaces.Sequence(UNIT))
    assert rows(nested, [[0.5], [], [0, 1]]) == [[[1]] * 3, [[1, 0, 0.5], [1, 2, 0], [1, 2, 1]]]
    assert rows(spaces.Sequence(graph), [value, value])[2] == [[1, 1, 0, 2], [1, 3, 2, 2]]


def test_settings_reach_the_fields_of_items():
    item = spaces.Dict(flow=UNIT, name=spaces.Text(3), time=spaces.Box(0, 2e9, (), np.float64))
    value = {"jobs": [{"flow": -9999, "name": object(), "time": 1.7e9 + 1}]}
    settings = {"missing": {"jobs.flow": -9999}, "ignore": ["jobs.name"]}
    ((row,),) = rows(spaces.Dict(jobs=spaces.Sequence(item)), value, **settings)
    assert row[1] > 1e38
    assert row[2:] == [1.7e9, 1]


COLLECTIONS = st.recursive(
    st.sampled_from([UNIT, THREE, spaces.MultiBinary(2), spaces.Text(3), JOB]),
    lambda inner: (
        st.builds(spaces.Sequence, inner, stack=st.booleans())
        | st.builds(spaces.Graph, st.sampled_from([UNIT, THREE]), st.sampled_from([None, THREE]))
        | st.builds(spaces.OneOf, st.lists(inner, min_size=1, max_size=2))
        | st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=2))
        | st.builds(spaces.Dict, a=inner, b=inner)
    ),
    max_leaves=4,
)


@given(COLLECTIONS, st.integers(0, 99))
def test_any_sample_is_read_the_same_by_the_saved_space(gym_space, seed):
    gym_space.seed(seed)
    space, value = Space(gym_space), gym_space.sample()
    loaded = Space(space_from_json(space.to_json()))
    assert loaded == space
    for a, b in zip(space.read(value), loaded.read(value), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Sequence(UNIT), [0, np.nan], "In item 1, observation must be finite"),
        (
            spaces.Sequence(JOB),
            [{"size": [1], "kind": 1}],
            r"In item 0, observation.size has shape",
        ),
        (spaces.Sequence(JOB), [{"size": [1, 2]}], "In item 0, observation.kind is missing"),
        (spaces.Sequence(JOB), {"size": [[1, 2]], "kind": [1, 1]}, "need one length"),
        (spaces.Sequence(UNIT), None, "must be a sequence of items"),
        (spaces.Sequence(UNIT), np.zeros(2**17 + 1), "the limit is 131,072"),
        (spaces.Graph(UNIT, None), ([0, 1], None, [[0, 2]]), "holds 2, but there are 2 nodes"),
        (spaces.Graph(UNIT, None), ([0, 1], None, [[0, 1, 1], [1, 0, 1]]), "a row of two"),
        (spaces.Graph(UNIT, THREE), ([0, 1], None, [[0, 1]]), "0 edges, but 1 edge_links"),
        (spaces.Graph(UNIT, None), np.zeros(3), "must be a GraphInstance"),
        (spaces.Graph(UNIT, None), {"nodes": [0], "edge_index": [[0, 0]]}, "dict with those keys"),
        (spaces.Graph(UNIT, None), {"nodes": [0], "edges": [(0, 0)]}, "but no edge_links"),
        (spaces.Text(9), "a b", "' ' is not among the characters"),
        (spaces.OneOf([UNIT]), (1, 0.5), "an index from 0 to 0"),
    ],
)
def test_a_bad_value_is_named(space, value, message):
    with pytest.raises(TropismError, match=message):
        Space(space).read(value)


def test_capacities_rise_in_a_few_steps():
    (table,) = Space(spaces.Sequence(UNIT)).tables.values()
    sizes = [capacity.capacity_for(table, count) for count in range(100)]
    assert all(size >= count for count, size in enumerate(sizes))
    assert sorted(set(sizes)) == [8, 12, 16, 24, 32, 48, 64, 96, 128]


BOXES = spaces.Dict(a=spaces.Box(0, 1, (3, 2)), b=spaces.Box(0, 1, (3,)), c=spaces.Box(0, 1, (4,)))


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (THREE, {"sets": {"x": ("a", "c")}}, "same number of items"),
        (THREE, {"sets": {"x": ("a", "d")}}, "sets names 'd'"),
        (THREE, {"sets": {"x": "a", "y": "a"}}, "in two sets"),
        (THREE, {"sets": {"c": "a"}}, "both called observation.c"),
        (THREE, {"pointers": {"acton": "a"}}, "Did you mean 'action'"),
        (THREE, {"pointers": {"action": "e"}}, "no set of the observation"),
        (THREE, {"pointers": {"action": "c"}}, "has 4 items, but action can refer to only 3"),
        (spaces.MultiDiscrete([3, 3]), {"pointers": {"action": "a"}}, "as in action.0"),
        (spaces.Tuple([THREE, UNIT]), {"joint": (0, 1)}, "two different discrete choices"),
        (spaces.MultiDiscrete([2000] * 2), {"joint": (0, 1)}, "the limit is 1,048,576"),
        (THREE, {"ordered": "a"}, "no Sequence or declared set"),
        (THREE, {"images": "b"}, "no height and width"),
    ],
)
def test_a_bad_declaration_is_named(actions, settings, message):
    with pytest.raises(TropismError, match=message):
        problem_for(BOXES, actions, **settings)


def test_images_overrides_the_space():
    space = spaces.Dict(table=spaces.Box(0, 1, (9, 9)), board=spaces.Box(-5, 5, (2, 4, 4)))

    def axes(**settings):
        leaves = problem_for(space, THREE, **settings).observations.leaves
        return [leaf.image_axis for leaf in leaves]

    assert (axes(), axes(images=()), axes(images="board")) == ([None, 0], [None] * 2, [1, None])
    assert axes(sets="table") == [None, None]


def legal(problem, mask=None, jobs=2, machines=2):
    observation = {"jobs": [0] * jobs, "machines": [0] * machines}
    return read_observation(problem, observation, None, mask, ()).mask.astype(int).tolist()


def test_a_pointer_is_legal_for_the_items_present_and_narrowed_by_a_mask():
    problem = problem_for(JOBS, spaces.Discrete(4), pointers={"action": "jobs"})
    assert legal(problem) == legal(problem, np.ones(4, bool)) == [1, 1, 0, 0]
    assert legal(problem, [0, 1]) == legal(problem, [0, 1, 1, 1]) == [0, 1, 0, 0]
    for mask, jobs, message in [
        ([0, 0, 1, 1], 2, "no legal action"),
        ([1, 1, 1], 2, "one flag for each"),
        (None, 0, "observation.jobs is empty"),
        (None, 5, "has 5 items, but action can refer to only 4"),
    ]:
        with pytest.raises(TropismError, match=message):
            legal(problem, mask, jobs)
    waits = problem_for(JOBS, spaces.Discrete(4, start=-1), pointers={"action": "jobs"})
    assert (legal(waits, jobs=0), legal(waits)) == ([1, 0, 0, 0], [1, 1, 1, 0])


@pytest.mark.parametrize(
    ("actions", "pointers", "by_part"),
    [
        (spaces.MultiDiscrete([3, 2]), {"action": ("jobs", "machines")}, [1, 1, 1, 0, 1]),
        (spaces.Tuple([THREE, spaces.Discrete(2)]), {1: "machines", 0: "jobs"}, (None, [0, 1])),
        (spaces.Dict(z=THREE, m=spaces.Discrete(2)), {"z": "jobs", "m": "machines"}, {"m": [0, 1]}),
    ],
)
def test_two_pointers_choose_a_pair(actions, pointers, by_part):
    problem = problem_for(JOBS, actions, pointers=pointers)
    assert legal(problem, machines=1) == [1, 0, 1, 0, 0, 0]
    assert legal(problem, by_part) == [0, 1, 0, 1, 0, 0]
    for pairs in (np.array([[0, 1], [1, 0]]), [[0, 1], [1, 0], [1, 1]]):
        assert legal(problem, pairs) == [0, 1, 1, 0, 0, 0]
    (action,) = problem.actions.write(np.float32([[5]]), scaled=True)
    assert action in actions
    assert list(action.values() if isinstance(action, dict) else action) in ([2, 1], [1, 2])
    assert problem.actions.to_vector(action, scaled=True).tolist() == [5]
    flags = np.array([0, 1, 1, 0, 0, 0], bool)
    user_mask = masks.to_user_mask(problem.actions, flags, {problem.actions.pair.name})
    assert legal(problem, user_mask) == flags.tolist()
    assert problem_for(JOBS, actions, pointers=pointers, joint=()).actions.pair is None


def test_an_observed_mask_never_shows_the_network_a_position():
    mask = spaces.MultiBinary(3)
    fixed = problem_for(
        spaces.Dict(a=BOXES["a"], action_mask=mask), THREE, pointers={"action": "a"}
    )
    (items,) = fixed.observations.fixed_sets
    assert [x.name for x in items.members] == ["observation.a", "observation.action_mask"]
    varying = problem_for(spaces.Dict(**JOBS, action_mask=mask), THREE, pointers={"action": "jobs"})
    assert not varying.observations.plain
    observation = {"jobs": [0, 0], "machines": [], "action_mask": [0, 1, 1]}
    assert read_observation(varying, observation, None, None, ()).mask.tolist() == [0, 1, 0]


class Diagonal(gym.Env):
    """Allows two pairs, which share no option, and pays for the second. It raises for others."""

    observation_space = spaces.Dict(x=UNIT)
    action_space = spaces.Dict(colour=spaces.Discrete(2), size=spaces.Discrete(3, start=1))
    PAIRS = np.array([[1, 0], [0, 0], [0, 1]], np.int8)

    def reset(self, *, seed=None, options=None):
        return {"x": 0.0}, {"action_mask": self.PAIRS}

    def step(self, action):
        assert self.PAIRS[action["size"] - 1, action["colour"]]
        return (
            {"x": 0.0},
            float(action["colour"] + np.random.default_rng(0).random()),
            True,
            False,
            {},
        )


@pytest.mark.parametrize("settings", [tropism.PPO(), tropism.DQN(warmup_steps=100)])
def test_train_finds_a_mask_of_pairs_for_plain_parts(settings, tmp_path):
    train(Diagonal, settings, 1024, eval_episodes=0).save(tmp_path / "agent")
    agent = tropism.load(tmp_path / "agent")
    assert agent.algorithm.network.joint == ("size", "colour")
    assert agent.policy()(*Diagonal().reset()) == {"colour": 1, "size": 3}
    own = tropism.Agent(settings, Diagonal.observation_space, Diagonal.action_space)
    with pytest.raises(TropismError, match=r"Network\(joint=\('size', 'colour'\)\)"):
        own.act(*Diagonal().reset())


def test_an_observed_mask_of_pairs_needs_no_declaration():
    def joint(counts, shape):
        observations = spaces.Dict(action_mask=spaces.MultiBinary(shape))
        return problem_for(observations, spaces.MultiDiscrete(counts)).actions.joint

    assert joint([3, 3], (3, 3)) == ("action.0", "action.1")
    assert joint([3, 4], (4, 3)) == ("action.1", "action.0")
    assert joint([3, 3], (2, 3)) == joint([2, 2], (2, 2)) == ()  # These have a row for each part.


@pytest.mark.parametrize("space", [spaces.Sequence(UNIT), spaces.Text(3), spaces.OneOf([UNIT])])
def test_they_cannot_be_actions(space):
    with pytest.raises(TropismError, match="cannot use as an action"):
        ActionSpace(space)


class Knapsack(gym.Env):
    observation_space = spaces.Dict(weights=BOXES["b"], values=BOXES["a"], room=UNIT)
    action_space = THREE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        x = self.np_random.random((3, 3), np.float32)
        return {"weights": x[0], "values": x[:, 1:], "room": x[1, 0]}, {}

    def step(self, action):
        return self.reset()[0], float(action), True, False, {}


def test_check_suggests_the_declarations():
    (warning,) = tropism.check(Knapsack, steps=20).warnings
    assert "sets={'items': ('values', 'weights')}, pointers={'action': 'items'}" in warning
    (warning,) = tropism.check(
        Knapsack, steps=20, network=Network(pointers={"action": "values"})
    ).warnings
    assert "observation.weights as many entries" in warning
    (error,) = tropism.check(Largest, steps=20).errors
    assert "Network(pointers={'action': 'sizes'})" in error
    assert str(tropism.check(Largest, steps=50, network=LARGEST)).endswith("No problem was found.")
    report = str(tropism.check(Plant, steps=50, network=Plant.DECLARED))
    assert "observation.jobs: from 0 to 10 items" in report
    assert "A run would resume exactly: yes" in report
