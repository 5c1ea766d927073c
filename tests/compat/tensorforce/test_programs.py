"""A program for each way in which Tensorforce's documentation drives an agent. Each must learn."""

import json
from pathlib import Path

import numpy as np
import pytest

import tropism
from tests.compat.tensorforce.plants import Dose, Recall, Shop, Valve, Valves, play, score
from tropism.compat.tensorforce import Agent, Environment, Runner

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "samples" / "tensorforce"
SEEDED = dict(config=dict(seed=0))
PPO = dict(agent="ppo", batch_size=4, learning_rate=0.003, discount=0.5, **SEEDED)
REPLAY = dict(memory=1000, batch_size=16, discount=0.5, update_frequency=2)


@pytest.fixture
def valve():
    return Environment.create(environment=Valve)


def test_runner(tmp_path):
    (file := tmp_path / "ppo.json").write_text(json.dumps(PPO))
    runner = Runner(agent=str(file), environment=Valve)
    runner.run(num_episodes=60)
    assert np.mean(runner.episode_returns[:4]) < 7 < 9 < np.mean(runner.episode_returns[-10:])
    assert (runner.episodes, runner.timesteps, runner.updates) == (60, 600, 15)
    runner.run(num_episodes=5, evaluation=True)
    assert runner.evaluation_returns == [10.0] * 5
    assert runner.agent.updates == 15
    runner.close()


@pytest.mark.parametrize(("rate", "learns"), [(0.003, True), (0.0, False)])
def test_act_and_observe(valve, rate, learns):
    agent = Agent.create(PPO, valve, learning_rate=rate)
    play(agent, valve, 60)
    sampled = [agent.act([0.8], independent=True, deterministic=False) for _ in range(200)]
    assert (np.mean(sampled) > 0.8) == learns


@pytest.mark.parametrize(
    "given",
    [
        dict(agent="trpo", batch_size=4, discount=0.5),
        dict(agent="reinforce", batch_size=2, learning_rate=0.01, discount=0.5),
        dict(agent="vpg", batch_size=2, learning_rate=0.01, discount=0.5, baseline="auto"),
        dict(agent="a2c", batch_size=10, learning_rate=0.01, discount=0.5),
        dict(agent="double_dqn", exploration=0.2, **REPLAY),
        dict(agent="dueling_dqn", exploration=0.2, **REPLAY),
    ],
    ids=lambda given: given["agent"],
)
def test_each_agent_learns(valve, given):
    agent = Agent.create(given, valve, **SEEDED)
    play(agent, valve, 60)
    assert score(agent, valve) == 10


def test_ddpg_learns_in_the_actions_units():
    dose = Environment.create(Dose)
    agent = Agent.create("ddpg", dose, exploration=0.7, **REPLAY, **SEEDED)
    assert score(agent, dose) < 6
    play(agent, dose, 400)  # An actor whose tanh saturates early can take 300 to come back.
    assert score(agent, dose) > 9.5


@pytest.mark.parametrize(("rnn", "learns"), [(3, True), (False, False)])
@pytest.mark.long
def test_a_memory_travels_in_the_internals(rnn, learns):
    recall, network = Environment.create(Recall), dict(type="auto", size=16, rnn=rnn)
    agent = Agent.create(PPO, recall, network=network, batch_size=16, learning_rate=0.01)
    play(agent, recall, 400)
    assert (score(agent, recall, 100) > 0.9) == learns


def test_act_experience_and_update(valve):
    agent = Agent.create(PPO, valve)
    for _ in range(30):
        steps, states, internals, terminal = [], valve.reset(), agent.initial_internals(), False
        while not terminal:
            actions, later = agent.act(states, internals, independent=True, deterministic=False)
            following, terminal, reward = valve.execute(actions=actions)
            steps.append((states, internals, actions, terminal, reward))
            states, internals = following, later
        names = "states", "internals", "actions", "terminal", "reward"
        agent.experience(**dict(zip(names, map(list, zip(*steps, strict=True)), strict=True)))
        agent.update()
    assert (agent.episodes, agent.timesteps, agent.updates) == (30, 300, 30)
    assert score(agent, valve) == 10


def test_masking():
    """The shop raises on a machine that is down."""
    shop = Environment.create(Shop, max_episode_timesteps=10)
    assert 3 < score(Agent.create("random", shop, **SEEDED), shop) < 7
    agent = Agent.create(PPO, shop)
    play(agent, shop, 80)
    assert score(agent, shop) == 10


@pytest.mark.parametrize(
    "options",
    [
        dict(environment=Valve),
        dict(environment=Valves),
        dict(environment=Valve, remote="multiprocessing"),
    ],
    ids=["objects", "vectorised", "processes"],
)
def test_parallel(valve, options):
    runner = Runner(PPO, num_parallel=2, **options)
    runner.run(num_episodes=80, batch_agent_calls=True)
    assert set(runner.episode_timesteps) == ({9, 10} if Valves in options.values() else {10})
    assert score(runner.agent, valve) == 10
    runner.close()


def test_parallel_act_and_observe():
    valves = [Environment.create(Valve) for _ in range(3)]
    agent = Agent.create("dqn", valves[0], parallel_interactions=3, **REPLAY, **SEEDED)
    for _ in range(20):
        states = [valve.reset() for valve in valves]
        for _ in range(10):
            actions = agent.act(states=np.array(states), parallel=[0, 1, 2])
            states, terminal, reward = zip(*map(type(valves[0]).execute, valves, actions))  # noqa: B905
            agent.observe(terminal=terminal, reward=reward, parallel=[0, 1, 2])
    assert (agent.episodes, agent.timesteps) == (60, 600)
    assert score(agent, valves[0]) == 10


def test_save_and_load(valve, tmp_path):
    agent = Agent.create(PPO, valve, saver=dict(directory=tmp_path / "saver", frequency=2))
    play(agent, valve, 60)
    path = agent.save(directory=tmp_path / "model", append="episodes")
    agent.close()
    assert tropism.load(path).policy()([0.8]) == 1
    for folder in ("saver", "model"):
        loaded = Agent.load(directory=tmp_path / folder, format="checkpoint", environment=valve)
        assert score(loaded, valve) == 10
        play(loaded, valve, 4)
        assert (loaded.episodes, loaded.timesteps, loaded.updates) == (64, 640, 16)
    assert len(list(tmp_path.glob("saver/*.safetensors"))) == 8


@pytest.mark.long
def test_record_and_pretrain(valve, tmp_path):
    recorder = dict(directory=tmp_path, frequency=5)
    expert = Agent.create(lambda level: int(level[0] < 0.5), valve, recorder=recorder, **SEEDED)
    play(expert, valve, 12)
    expert.close()
    agent = Agent.create(PPO, valve)
    with pytest.warns(tropism.TropismWarning, match="pretrain is approximated"):
        agent.pretrain(directory=tmp_path, num_iterations=30)
    assert score(agent, valve) == 0  # It does as it was shown, though that earns nothing.


@pytest.mark.filterwarnings("ignore:pretrain is approximated")
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:These readings never varied")
def test_pretrain_on_what_tensorforce_recorded():
    """See the README beside the traces."""
    states = dict(level=dict(type="float", shape=2), day=dict(type="int", num_values=3))
    power = dict(type="float", min_value=0.0, max_value=10.0)
    actions = dict(tool=dict(type="int", num_values=3), power=power)
    agent = Agent.create(PPO, states=states, actions=actions, max_episode_timesteps=3)
    agent.pretrain(directory=SAMPLES / "named", num_iterations=1)
    for day in range(3):
        found = agent.act(dict(level=[0.5, 0.5], day=day), independent=True)
        assert found == dict(tool=day, power=pytest.approx(2.5 * day, abs=0.3))


def test_the_same_environment_trains_natively():
    shop = Environment.create(Shop, max_episode_timesteps=10).to_gymnasium()
    settings = tropism.PPO(rollout_steps=100, discount=0.5)
    agent = tropism.train(shop, settings, steps=1500, progress=False)
    assert tropism.evaluate(agent, shop, episodes=10).mean == 10


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.long
def test_ppo_balances_the_pole_within_100_episodes(seed):
    settings = dict(batch_size=12, update_frequency=1, multi_step=5, learning_rate=0.0018)
    settings |= dict(likelihood_ratio_clipping=0.1, discount=0.9985, config=dict(seed=seed))
    runner = Runner(dict(agent="ppo", **settings), dict(environment="gym", level="CartPole"))
    runner.run(num_episodes=100, callback=lambda r, _: np.mean(r.episode_returns[-10:]) < 475)
    assert np.mean(runner.episode_returns[-10:]) >= 475
