import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tropism import TropismError
from tropism.data.episodes import EpisodeBatch, read_episodes
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

PROBLEM = Problem(
    Space(spaces.Dict(level=spaces.Box(0, 9, (1,)), day=spaces.Discrete(7, start=1))),
    ActionSpace(spaces.Dict(tool=spaces.Discrete(3, start=-1), power=spaces.Box(10, 20, ()))),
    1,
)


def episode(length=2, **changes):
    return {
        "observations": [{"level": [t], "day": 1 + t % 7} for t in range(length + 1)],
        "actions": [{"tool": t % 2 - 1, "power": 10 + 5 * (t % 3)} for t in range(length)],
        "rewards": [0.5 * t for t in range(length)],
        "terminated": False,
        **changes,
    }


def read(episodes, masked=(), **options):
    return read_episodes(PROBLEM, episodes, scaled=True, masked=masked, **options)


def test_episodes_become_steps():
    masks = [{"tool": [1, 0, 1]}, {"tool": [0, 1, 1]}, {"tool": [0, 0, 0]}]
    recording = read([episode(masks=masks, terminated=True), episode(1, masks=masks[:2])])
    steps = recording.steps
    assert (recording.masked, recording.lengths.tolist()) == ({"action.tool"}, [2, 1])
    assert steps.observation["observation.level"].tolist() == [[0], [1], [0]]
    assert steps.next_observation["observation.level"].tolist() == [[1], [2], [1]]
    order = [leaf.name for leaf in PROBLEM.actions.leaves]
    assert steps.action[:, order.index("action.power")].tolist() == [-1, 0, -1]
    assert steps.action[:, order.index("action.tool")].tolist() == [0, 1, 0]
    assert steps.next_mask.tolist() == [[0, 1, 1], [0, 0, 0], [0, 1, 1]]
    assert steps.reward.tolist() == [0, 0.5, 0]
    flags = steps.first, steps.terminated, steps.truncated
    assert [x.tolist() for x in flags] == [[1, 0, 1], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "changes",
    [
        {"observations": {"day": np.array([1, 2, 3]), "level": np.arange(3.0)[:, None]}},
        {"actions": pd.DataFrame({"power": [10, 15], "tool": [-1, 0]}, index=[7, 8])},
        {"rewards": pd.Series([0, 0.5], index=[7, 8])},
        {"rewards": (0, 0.5), "terminated": np.array([0, 0]), "truncated": [False, True]},
        {"infos": [{}, {"cost": 1}, {}], "task": 7},
    ],
)
def test_other_forms_give_the_same_steps(changes):
    found, clean = read(iter([episode(**changes)])).steps, read(episode()).steps
    jax.tree.map(np.testing.assert_array_equal, found, clean)


def changed(name, step, **fields):
    broken = episode(3)
    broken[name][step] = {**broken[name][step], **fields}
    return broken


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (changed("observations", 2, level=[1, 2]), r"episode 1, at step 2: .*observation\.level"),
        (changed("observations", 3, level=[np.nan]), r"episode 1, at step 3: .*observation\.level"),
        (changed("observations", 0, day=0), r"episode 1, at step 0: .*observation\.day"),
        (changed("actions", 1, tool=2), r"episode 1, at step 1: .*action\.tool"),
        (changed("actions", 2, power=45), r"episode 1, at step 2: .*action\.power"),
        (episode(rewards=[0, np.inf]), r"episode 1, at step 1: .*reward"),
        (episode(masks=[{"tool": [0, 1, 1]}] * 3), r"episode 1, at step 0: .*action\.tool"),
        (episode(observations=episode()["observations"][:2]), "Episode 1 has 2 actions but 2 obs"),
        (episode(terminated=[True, False]), "Episode 1 is terminated at step 0, but continues"),
        (episode(0), "Episode 1 has no steps"),
        (episode(rewards=None), "Episode 1 has no 'rewards'"),
        (episode(action_masks=[]), "Episode 1 has 'action_masks'. Did you mean 'masks'"),
        (episode(action_mask=[]), "Episode 1 has 'action_mask'. Did you mean 'masks'"),
        ([1, 2], "Episode 1 is a list"),
    ],
)
def test_what_does_not_fit_is_refused_by_place(broken, message):
    with pytest.raises(TropismError, match=message):
        read([episode(), broken])


def test_a_mask_or_a_reward_may_be_missing_only_if_nothing_needs_it():
    assert not read(episode(rewards=None, terminated=None), needs_rewards=False).has_rewards
    with pytest.raises(TropismError, match=r"episode 0, at step 0: .*mask"):
        read(episode(), masked={"action.tool"})
    with pytest.raises(TropismError, match="Episode 0 has no 'rewards'"):
        read([episode(rewards=None), episode()], needs_rewards=False)
    with pytest.raises(TropismError, match="no episodes"):
        read([])


@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 4))
def test_columns_keep_each_episode_whole(lengths, count):
    recording = read([episode(n, rewards=100 * i + np.arange(n)) for i, n in enumerate(lengths)])
    rows = recording.to_trajectory(count, 3)
    assert rows.valid.shape[0] % 3 == 0
    back = EpisodeBatch.of(rows).steps
    found = np.split(back.reward, np.flatnonzero(back.first)[1:])
    expected = [list(100 * i + np.arange(n)) for i, n in enumerate(lengths)]
    assert sorted(map(list, found)) == expected
    assert back.truncated.sum() == len(lengths)
