"""Who shares a network, who shares a reward, and which games have hidden moves."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tropism
from tests.support import TWO, UNIT, Spy, train
from tests.team_support import RPS, TIC_TAC_TOE, Crew, Nim, Noisy
from tropism import TropismError, TropismWarning
from tropism.agent.pool import Pool
from tropism.drivers.multi_agent.probe import are_opposed, sides_of
from tropism.envs.multi_agent.score import TeamScore


def layout(env, steps=8, **options):
    return train(env, Spy(), steps, eval_episodes=0, **options)._core.learner.layout


def mixed():
    return Crew(4, spaces_of=lambda i: (UNIT, spaces.Discrete(3) if i == 3 else TWO))


def test_alike_agents_share_a_network():
    team = train(mixed(), Spy(), 8)
    assert team.groups == {"a": ["a0", "a1", "a2"], "a3": ["a3"]}
    assert team["a0"] is team["a2"] is not team["a3"]
    assert list(team) == ["a0", "a1", "a2", "a3"]
    assert "a9" not in team
    with pytest.raises(TropismError, match=r"no agent 'a33'.*'a3'"):
        team["a33"]


@pytest.mark.parametrize("groups", [{"lead": ["a1"]}, {"lead": "a1"}, {"a1": "lead"}])
def test_groups_say_otherwise(groups):
    expected = {"lead": ["a1"], "a": ["a0", "a2"], "a3": ["a3"]}
    assert layout(mixed(), groups=groups).groups == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"all": ["a0", "a3"]}}, "a0 and a3 have different spaces"),
        ({"groups": {"x": ["a0"], "y": ["a0"]}}, "twice"),
        ({"groups": {"x": ["a00"]}}, "Did you mean 'a0'"),
        ({"groups": ["a0"]}, "must be a dict"),
        ({"sides": [["a0"], ["a1"]]}, "together hold"),
        ({"sides": [["a0", "a1"], ["a2", "a3"]], "rewards": "shared"}, "leave rewards"),
        ({"rewards": "oposed"}, "Did you mean 'opposed'"),
        ({"fixed": {"a00": "random"}}, "Did you mean 'a0'"),
        ({"fixed": dict.fromkeys(["a0", "a1", "a2", "a3"], "random")}, "Every agent is fixed"),
        ({"fixed": {"a0": 3}}, "must be played by"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(TropismError, match=message):
        layout(mixed(), **options)


def test_a_declaration_applies_to_the_groups_that_have_its_field():
    def spaces_of(i):
        return spaces.Dict({"flow" if i else "level": UNIT}), TWO

    env = Crew(2, lambda i, t: {"flow": [np.nan]} if i else {"level": [0.0]}, spaces_of=spaces_of)
    team = train(env, Spy(network={"missing": {"flow": None}}), 8)
    assert [dict(team[x].algorithm.network.missing) for x in team] == [{}, {"flow": None}]
    with pytest.raises(TropismError, match="missing names 'flw'"):
        train(env, Spy(network={"missing": {"flw": None}}), 8)


def independent():
    return Crew(3, pay=lambda i, actions, t: float(actions[f"a{i}"]))


def two_against_one():
    return Crew(3, pay=lambda i, actions, t: (1 if i else -2) * sum(actions.values()))


@pytest.mark.parametrize(
    ("env", "sides", "self_play", "hidden_moves"),
    [
        (Noisy, [["a0", "a1", "a2"]], False, False),
        (independent, [["a0"], ["a1"], ["a2"]], False, False),
        (two_against_one, [["a0"], ["a1", "a2"]], True, True),
        (Nim, [["first"], ["second"]], True, False),
        (lambda: Nim(payoffs=(1, 0)), [["first"], ["second"]], True, False),
        (lambda: Nim(payoffs=(1, 1)), [["first", "second"]], False, False),
        (TIC_TAC_TOE, [["player_1"], ["player_2"]], True, False),
        (RPS, [["player_0"], ["player_1"]], True, True),
    ],
)
def test_random_play_shows_the_kind_of_game(env, sides, self_play, hidden_moves):
    found = layout(env, envs=1)
    assert (found.sides, found.self_play, found.hidden_moves) == (sides, self_play, hidden_moves)


def test_teammates_may_have_rewards_of_their_own():
    def pay(i, actions, t):
        return (1 if i < 2 else -1) * sum(actions.values()) + 0.1 * actions[f"a{i}"]

    assert layout(Crew(4, pay=pay)).sides == [["a0", "a1"], ["a2", "a3"]]
    declared = layout(Crew(4, pay=lambda *_: 0.0), sides=[["a0", "a3"], ["a1", "a2"]])
    assert (declared.self_play, declared.sides) == (True, [["a0", "a3"], ["a1", "a2"]])


def test_a_state_that_only_joins_the_observations_is_not_asked_for():
    class Stated(Crew):
        hidden = 0

        def state(self):
            return np.array([self.t, 10 + self.t * (1 + self.hidden)])

    env = Stated()
    assert layout(env).state == "observations"
    env.hidden = 1
    assert layout(env).state == "state"


def test_a_turn_based_game_may_hide_its_moves():
    assert layout(pettingzoo.make("aec", "classic/rps-v2")).hidden_moves


def test_one_learner_against_a_fixed_opponent_is_no_self_play():
    assert not layout(Nim(), fixed={"second": "random"}).self_play


def test_opposition_that_random_play_misses_is_reported():
    class Late(Crew):
        episodes = 0

        def reset(self, seed=None, options=None):
            self.episodes += 1
            return super().reset(seed)

    env = Late(length=1)
    env.pay = lambda i, actions, t: (env.episodes > 100) * (2 * i - 1) * float(actions["a0"])
    with pytest.warns(TropismWarning, match="rewards='opposed'"):
        train(env, Spy(length=100), 1000, eval_episodes=0)


def test_chance_rarely_looks_like_opposition():
    rng, singles = np.random.default_rng(0), [[i] for i in range(5)]
    assert sum(are_opposed(rng.normal(size=(30, 5)), singles) for _ in range(500)) <= 2
    winners = np.eye(5)[rng.integers(5, size=30)] + rng.normal(0, 0.1, (30, 5))
    assert are_opposed(winners, singles)


def test_absent_agents_do_not_divide_a_side():
    assert sides_of(np.array([[1, np.nan, 1, 2], [3, 3, 3, 3]])) == [[0, 1, 2], [3]]


@given(st.lists(st.dictionaries(st.integers(0, 3), st.integers(-3, 3), min_size=1), min_size=1))
def test_a_teams_return_is_the_shared_reward_or_the_mean_return(steps):
    score, agents = TeamScore(), {name for step in steps for name in step}
    total = sum(score.reward(step) for step in steps)
    costs = sum(score.info((k, {"cost": x}) for k, x in step.items())["cost"] for step in steps)
    mean = sum(sum(step.values()) for step in steps) / len(agents)
    equal = all(len(set(step.values())) == 1 for step in steps)
    shared = equal and len({max(step.values()) for step in steps}) > 1
    assert total == pytest.approx(sum(max(x.values()) for x in steps) if shared else mean, abs=1e-9)
    assert costs == pytest.approx(mean, abs=1e-9)


def test_ratings_recover_the_strengths_behind_the_margins():
    pool, strength, advantage = Pool(steps=[0]), [0.0, 0.4, 1.5, 1.1], [0.3, -0.3]
    for player in (1, 2, 3):
        for opponent in range(player):
            for side in (0, 1, 0):
                pool.add_game(
                    opponent, side, strength[player] - strength[opponent] + advantage[side]
                )
        pool.add([], 10 * player, ())
    assert pool.ratings() == pytest.approx({1: 0.4, 2: 1.5, 3: 1.1})


def test_the_pool_keeps_random_play_and_the_opponents_in_use():
    pool = Pool()
    for number in range(100):
        pool.add([], number, {1})
    assert len(pool.actors) == 24
    assert {0, 1, 99} <= pool.actors.keys()
    assert np.diff(list(pool.actors)).max() <= 8


def test_check_describes_the_team_and_each_group():
    findings = tropism.check(TIC_TAC_TOE, steps=500)
    assert not findings.errors
    text = str(findings)
    assert "Agents: 2, which take turns" in text
    assert "player_1 against player_2. Training is self-play, and the policy is determ" in text
    assert "A run would resume exactly: yes" in text
    text = str(tropism.check(Noisy, steps=300))
    assert "Rewards: shared" in text
    assert "Critics also read: 3 values of state()" in text
    (error,) = tropism.check(Crew(observe=lambda i, t: [np.nan if t == 2 else 0.0])).errors
    assert "For a0" in error
