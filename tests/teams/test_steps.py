"""What each agent's trajectory holds, against values written out."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import tropism
from tests.support import TWO, Scripted, Spy, train
from tests.team_support import Crew, Nim
from tropism import TropismError


def columns(env, steps, count=2, **options):
    """Each agent's valid steps in one environment."""
    train(env, Spy(length=steps), steps, eval_episodes=0, **options)
    jax.effects_barrier()
    (rollout,) = Spy.seen
    return [jax.tree.map(lambda x, i=i: x[rollout.valid[:, i], i], rollout) for i in range(count)]


def seen(steps, which="observation"):
    return getattr(steps, which)["observation"].ravel().tolist()


@pytest.mark.parametrize("turn_based", [False, True])
def test_a_step_has_the_agents_own_observations_rewards_and_ends(turn_based):
    env = Crew(pay=lambda i, actions, t: 100 * i + t)
    env.render_mode = None
    env = parallel_to_aec(env) if turn_based else env
    first, second = columns(env, 12 if turn_based else 6, rewards="separate")
    assert seen(first) == [0, 1, 2, 0, 1, 2]
    assert seen(second, "next_observation") == [11, 12, 13, 11, 12, 13]
    assert second.reward.tolist() == [100, 101, 102] * 2
    assert first.first.tolist() == [True, False, False] * 2
    assert first.truncated.tolist() == [False, False, True] * 2
    assert not first.terminated.any()
    assert first.observation["team.member"].tolist() == [[False, False]] * 6
    assert second.observation["team.member"].tolist() == [[False, True]] * 6


def test_a_players_step_runs_to_its_own_next_turn():
    first, second = columns(Nim(4), 40, rewards="separate")
    for steps in (first, second):
        stones, taken = np.array(seen(steps)), steps.action[:, 0] + 1
        assert (taken <= stones).all()
        going = ~steps.terminated
        assert (np.array(seen(steps, "next_observation"))[going] < (stones - taken)[going]).all()
        assert steps.reward[going].tolist() == [0] * going.sum()
        won = (taken == stones)[steps.terminated]
        assert steps.reward[steps.terminated].tolist() == np.where(won, 1, -1).tolist()
        assert won.any()
        assert not won.all()


def test_self_play_learns_only_from_its_own_moves_in_whole_episodes():
    train(Nim(21), Spy(length=3000), 3000, eval_episodes=0)
    steps = Spy.take(0)
    assert 0.4 < len(steps.reward) / 1500 < 0.8  # Openings and earlier selves play the rest.
    np.testing.assert_array_equal(steps.first[1:], steps.terminated[:-1])
    going = ~steps.terminated[:-1]
    assert (np.array(seen(steps))[1:] == seen(steps, "next_observation")[:-1])[going].all()
    assert len(set(np.array(seen(steps))[steps.first])) > 5


def test_an_agent_that_leaves_a_team_gets_what_follows():
    env = Crew(pay=lambda i, actions, t: t + 1, length=4, spans={1: (0, 2)})
    _, leaver = columns(env, 4)
    assert leaver.reward.tolist() == [1, 2, 3, 4]
    assert seen(leaver) == [10, 11, 11, 11]
    assert leaver.observation["team.member"][:, 0].tolist() == [False, False, True, True]
    assert leaver.truncated.tolist() == [False, False, False, True]
    assert not leaver.terminated.any()
    assert len(set(leaver.action[1:, 0])) == 1
    assert leaver.mask.sum(1).tolist() == [2, 2, 1, 1]


def test_an_agent_with_rewards_of_its_own_ends_as_it_leaves():
    env = Crew(pay=lambda i, actions, t: t + 10 * i, length=4, spans={1: (0, 2)})
    _, leaver = columns(env, 4)
    assert leaver.reward.tolist() == [10, 11]
    assert leaver.terminated.tolist() == [False, True]


@pytest.mark.parametrize(("rewards", "credited", "total"), [(None, 1, 2.5), ("shared", 4, 4)])
def test_a_constant_reward_is_each_agents_own(rewards, credited, total):
    env = Crew(length=4, spans={1: (0, 1)})
    team = train(env, Spy(length=4), 4, eval_episodes=0, rewards=rewards)
    assert Spy.take(1).reward.sum() == credited
    assert team.metrics["return"] == tropism.evaluate(team, env, episodes=1).mean == total


@pytest.mark.parametrize("style", ["rebuilt", "replaced", "in place"])
def test_a_cost_counts_once_in_a_turn_based_environment(style):
    class Costly(Nim):
        def _inform(self):
            mover = self.agents[1 - self.agents.index(self.agent_selection)]
            if style == "rebuilt" or self.stones == self.start:
                self.infos = {name: {} for name in self.agents}
            if self.stones < self.start:
                self.infos[mover] = self.infos[mover] if style == "in place" else {}
                self.infos[mover]["cost"] = 1.0

    players = dict.fromkeys(["first", "second"], lambda stones: 1)
    assert tropism.evaluate(players, Costly(7), episodes=1).sums["cost"] == pytest.approx([3.5])


@pytest.mark.parametrize("style", ["forgets", "all"])
def test_an_environment_need_not_update_its_agents(style):
    class Careless(Crew):
        def step(self, actions):
            self.t += 1
            ends = {name: self.t == {"a0": 3, "a1": 1}[name] for name in actions}
            ends = {"__all__": self.t == 3} if style == "all" else ends
            return self._each(self.observe, self.agents), dict.fromkeys(actions, 1), ends, {}, {}

    result = tropism.evaluate("random", Careless(), episodes=1)
    assert (result.lengths, result.terminated) == (3, True)
    assert result.by_agent["a1"] == (3 if style == "all" else 1)


def test_an_agent_joins_late_and_again():
    env = Crew(pay=lambda i, actions, t: t, length=6, ends=(True, False), spans={1: (1, 2, 4, 9)})
    _, steps = columns(env, 6)
    assert seen(steps) == [11, 11, 11, 14, 15]
    assert steps.reward.tolist() == [1, 2, 3, 4, 5]
    assert steps.first.tolist() == [True, False, False, True, False]
    assert steps.truncated.tolist() == [False, False, True, False, False]
    assert steps.terminated.tolist() == [False, False, False, False, True]


def test_critics_get_the_state_or_else_all_observations():
    class WithState(Crew):
        def state(self):
            return {"time": self.t, "hidden": [7.0, np.nan]}

    (first, _), Spy.seen = columns(WithState(), 3), []
    assert first.observation["team.state"].tolist() == [[7, 0, t] for t in (0, 1, 2)]
    assert first.next_observation["team.state"][-1].tolist() == [7, 0, 3]
    first, _ = columns(Crew(), 3)
    assert first.observation["team.state"].tolist() == [[0, 10], [1, 11], [2, 12]]
    assert first.next_observation["team.state"][-1].tolist() == [3, 13]


def test_every_group_gets_the_whole_final_state():
    train(Crew(), Spy(length=3), 3, eval_episodes=0, groups={"lead": ["a0"]})
    jax.effects_barrier()
    assert [x.next_observation["team.state"][-1, 0].tolist() for x in Spy.seen] == [[3, 13]] * 2


def test_a_large_groups_observations_are_averaged():
    first, *_ = columns(Crew(count=11), 3)
    assert first.observation["team.state"].tolist() == [[50], [51], [52]]


def test_an_environment_may_reuse_its_buffers():
    buffers = np.zeros((2, 1), np.float32)

    def observe(i, t):
        buffers[i] = 10 * i + t
        return buffers[i]

    _, second = columns(Crew(observe=observe), 6)
    assert seen(second, "next_observation") == [11, 12, 13] * 2


def test_every_agent_is_charged_the_teams_cost():
    env = Crew(inform=lambda i, t: {"cost": t} if i == 0 else {}, spans={1: (1, 9)})
    train(env, Spy(length=3, limits={"cost": 9}), 3, eval_episodes=0)
    assert Spy.take(1).cost.ravel().tolist() == [1 + 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": lambda i, t: [np.nan if (i, t) == (1, 2) else 0]}, "step 2.*For a1.*finite"),
        ({"pay": lambda i, actions, t: np.nan if i else 0}, "For a1, reward must be finite"),
        ({"pay": lambda i, actions, t: "much"}, "For a0, reward must be a number"),
        ({"inform": lambda i, t: {"action_mask": [0, 0]}}, "For a0.*no legal"),
        ({"inform": lambda i, t: {} if t else {"action_mask": [0, 1]}}, "mask.*is missing"),
    ],
)
def test_a_bad_value_is_refused_with_the_agents_name(options, message):
    with pytest.raises(TropismError, match=f"(?i){message}"):
        train(Crew(**options), Spy(), 8, rewards="shared")


def test_values_of_other_types_give_the_same_steps():
    space = spaces.Dict(level=spaces.Box(0, 99, (1,)), mode=spaces.Discrete(3, start=5))

    def clean(i, t):
        return {"level": np.float32([t]), "mode": np.int64(5 + i)}

    def untidy(i, t):
        return {"mode": 5.0 + i, "level": t if i else [t]}

    found = []
    for observe, pay in [(clean, 2.0), (untidy, np.int8([2]))]:
        env = Crew(2, observe, lambda *_, pay=pay: pay, spaces_of=lambda i: (space, TWO))
        found.append(columns(env, 3)[1])
        Spy.seen = []
    np.testing.assert_equal(vars(found[0]), vars(found[1]))
    assert found[0].observation["observation.mode"].tolist() == [1, 1, 1]


def test_dicts_by_agent_without_pettingzoo_are_explained():
    class Plain:
        agents = ("a", "b")

        def reset(self, seed=None): ...

        def step(self, actions): ...

    by_agent = Scripted(pay=lambda action, t: {"a": 1.0, "b": 0.0})
    observed = Scripted(observe=lambda t: {"a": [0.0], "b": [0.0]})
    nested = Scripted(lambda t: {"a": {"x": 0}}, observation_space=spaces.Dict(x=TWO))
    for env in (Plain(), Plain, by_agent, observed, nested):
        with pytest.raises(TropismError, match=r"several agents.*pettingzoo\.ParallelEnv"):
            train(env, Spy(), 8)


def test_what_takes_one_agent_says_so():
    with pytest.raises(TropismError, match=r"several agents.*single_agent_env"):
        tropism.train_many(Crew, tropism.PPO(), seeds=2, steps=8, progress=False)
    with pytest.raises(TropismError, match="has one agent"):
        train("CartPole-v1", Spy(), 8, fixed={"a": "random"})
    with pytest.raises(TropismError, match="several agents"):
        train("CartPole-v1", Spy(), 8, groups={})
