"""Environments, the agent's calls and the runner, apart from learning."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tropism
from tests.compat.tensorforce.plants import Shop, Valve, play
from tropism.compat.tensorforce import Agent, Environment, Runner, TensorforceError

SAMPLES = Path(__file__).parents[2] / "samples" / "tensorforce"
CONSTANT = dict(agent="constant", action_values=1)


def raises(words):
    return pytest.raises(TensorforceError, match=words)


class TestEnvironment:
    def test_every_form_gives_the_same(self, tmp_path):
        spec = dict(environment="gym", level="CartPole", max_episode_timesteps=7)
        (file := tmp_path / "pole.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(spec).encode())
        made = [Environment.create(x) for x in (spec, file, str(file))]
        made += [Environment.create(**spec), Environment.create(gym.make("CartPole-v1"), 7)]
        for environment in made:
            assert environment.actions() == dict(type="int", num_values=2, shape=())
            environment.reset()
            assert [environment.execute(n % 2)[1] for n in range(7)] == [0] * 6 + [2]

    @pytest.mark.parametrize("name", ["tank_module", "tank_package.tank_module"])
    def test_a_module_stands_for_its_one_environment(self, name, tmp_path, monkeypatch):
        (file := tmp_path / f"{name.replace('.', '/')}.py").parent.mkdir(exist_ok=True)
        file.write_text(
            "from tests.compat.tensorforce.plants import Shop, Valve\nclass Tank(Valve): kind = 7"
        )
        monkeypatch.syspath_prepend(tmp_path)
        assert Environment.create(name).kind == 7
        with raises("'Dose', .*Name one"):
            Environment.create("tests.compat.tensorforce.plants")

    def test_a_limit_may_be_above_gymnasiums(self):
        environment = Environment.create("gym", 201, level="MountainCar-v0")
        environment.reset()
        assert [environment.execute(1)[1] for _ in range(201)] == [0] * 200 + [2]

    def test_the_environment_learns_of_its_limit(self):
        shop = Shop()
        Environment.create(shop, max_episode_timesteps=4)
        assert shop.max_episode_timesteps() == 4

    def test_the_custom_cartpole_follows_gymnasiums_physics(self):
        fixed = dict(pole_mass=0.1, pole_length=0.5, cart_mass=1.0, relative_force=10 / 9.8)
        ours = Environment.create("custom_cartpole", state_location=True, **fixed)
        theirs, order = gym.make("CartPole-v1").unwrapped, [3, 2, 0, 1]
        theirs.reset(seed=0)
        theirs.state = ours.reset()[order]
        for action in (0, 1, 1, 0, 1):
            expected = theirs.step(action)[0]
            np.testing.assert_allclose(ours.execute(action)[0][order], expected, atol=1e-6)

    def test_as_gymnasium(self):
        env = Environment.create(Shop, max_episode_timesteps=1).to_gymnasium()
        observation, info = env.reset()
        assert observation in env.observation_space
        (legal,) = np.nonzero(info["action_mask"]["machine"])
        assert observation["floor"]["down"] not in legal
        assert env.step({**env.action_space.sample(), "machine": legal[0]})[2:4] == (False, True)

    @pytest.mark.parametrize("remote", [None, "multiprocessing"])
    def test_attributes_are_the_environments(self, remote):
        environment = Environment.create(dict(environment=Valve, remote=remote))
        environment.reset()
        environment.high = 7
        assert (environment.high, environment.execute(7)[2]) == (7, 1)
        assert not hasattr(environment, "low")
        environment.close()

    def test_a_limit_holds(self):
        environment = Environment.create(Valve, max_episode_timesteps=1)
        with raises("twice"):
            Environment.create(environment, max_episode_timesteps=2)
        environment.reset()
        environment.execute(0)
        with raises("Call reset"):
            environment.execute(0)

    def test_reward_shaping(self):
        environment = Environment.create(Valve, reward_shaping=lambda s, a, t, r, n: (7.0, True))
        environment.reset()
        assert environment.execute(0)[1:] == (1, 7.0)

    def test_sockets_point_to_ray(self):
        with raises("cluster='ray'"):
            Environment.create(Valve, remote="socket-server", port=1)


class TestAgent:
    @pytest.fixture
    def valve(self):
        return Environment.create(Valve)

    @pytest.mark.parametrize(("terminal", "value"), [(1, 1.0), (2, 2.0)])
    def test_only_a_time_limit_bootstraps(self, valve, terminal, value):
        """One state, a reward of 1 and a discount of a half."""
        settings = dict(memory=200, batch_size=8, update_frequency=1, learning_rate=0.01)
        agent = Agent.create("dqn", valve, discount=0.5, config=dict(seed=0), **settings)
        for _ in range(300):
            agent.act([0.5])
            agent.observe(reward=1.0, terminal=terminal)

        assert tropism.appraise(agent.native, [0.5]).value == pytest.approx(value, abs=0.1)

    def test_batches_count_episodes(self, valve):
        agent, updates = Agent.create("ppo", valve, batch_size=3, update_frequency=2), []
        for _ in range(7):
            agent.act([0.5])
            updates.append(agent.observe(reward=1.0, terminal=True))
        assert updates == [0, 0, 1, 0, 1, 0, 1]

    def test_calls_out_of_order_and_bad_values_change_nothing(self, valve):
        agent = Agent.create("ppo", valve, batch_size=1)
        with raises("Call act first"):
            agent.observe(reward=0.0)
        with raises("finite|NaN|nan"):
            agent.act([np.nan])
        with raises("'extra'"):
            agent.act(dict(state=[0.5], extra=1))
        agent.act([0.5])
        with raises("twice"):
            agent.act([0.5])
        with raises("reward"):
            agent.observe(reward=np.inf)
        with raises("terminal"):
            agent.observe(reward=0.0, terminal=3)
        assert agent.observe(reward=1.0, terminal=True) == 1
        assert agent.timesteps == 1

    def test_the_constant_agent_obeys_masks_where_no_value_is_given(self):
        shop = Environment.create(Shop)
        agent = Agent.create("constant", shop, action_values=dict(rush=True))
        states = dict(shop.reset(), machine_mask=[False, False, True])
        found = agent.act(states, independent=True)
        assert (found["machine"], found["rush"], found["speed"].tolist()) == (2, True, [2, 2])
        with raises("forbids"):
            Agent.create("constant", shop, action_values=dict(machine=0)).act(states)
        with raises("outside"):
            Agent.create("constant", shop, action_values=dict(speed=5))

    def test_the_summarizer_writes_each_episode(self, valve, tmp_path):
        agent = Agent.create(CONSTANT, valve, summarizer=dict(directory=tmp_path, filename="a"))
        play(agent, valve, 2)
        agent.close()
        found = EventAccumulator(str(tmp_path / "a")).Reload().Scalars("episode-length")
        assert [(x.step, x.value) for x in found] == [(10, 10), (20, 10)]

    def test_the_recorder_writes_what_tensorforces_does(self, tmp_path):
        specs = dict(states=dict(type="float", shape=2), actions=dict(type="int", num_values=2))
        recorder = dict(directory=tmp_path, frequency=2)
        agent = Agent.create(lambda x: int(x[0] > 0.5), recorder=recorder, **specs)
        for terminal in (1, 2) * 2:
            for age in range(3):
                agent.act([age, 1.0])
                agent.observe(reward=age, terminal=terminal * (age == 2))
        ours, theirs = (sorted(x.glob("*.npz")) for x in (tmp_path, SAMPLES / "single"))
        assert [x.name for x in ours] == [x.name for x in theirs] != []
        for files in zip(ours, theirs, strict=True):
            with np.load(files[0]) as found, np.load(files[1]) as expected:
                np.testing.assert_equal(dict(found), dict(expected))

    def test_the_stored_sample_loads(self):
        agent = Agent.load(SAMPLES / "saved-1")
        assert (agent.episodes, agent.timesteps, agent.updates) == (60, 600, 15)
        assert agent.act([[0.2], [0.8]], independent=True).tolist() == [0, 1]

    def test_a_saver_keeps_its_latest_and_what_was_saved_by_hand(self, valve, tmp_path):
        saver = dict(directory=tmp_path, unit="episodes", frequency=1, max_checkpoints=1)
        agent = Agent.create(CONSTANT, valve, saver=saver)
        play(agent, valve, 1)
        agent.save(tmp_path, append="timesteps")
        play(agent, valve, 2)
        assert {x.name for x in tmp_path.iterdir()} == {"agent-10.json", "agent-3.json"}
        assert Agent.load(tmp_path).episodes == 3
        agent.restore(filename="agent-10")
        assert agent.episodes == 1

    def test_a_name_that_ends_in_a_number_is_no_checkpoint_of_another(self, valve, tmp_path):
        agent = Agent.create(CONSTANT, valve)
        agent.save(tmp_path, "best")
        play(agent, valve, 2)
        agent.save(tmp_path, "best-2")
        assert [Agent.load(tmp_path, x).episodes for x in ("best", "best-2")] == [0, 2]
        agent.save(tmp_path, "best", append="timesteps")
        assert Agent.load(tmp_path, "best").episodes == 2

    def test_closing_a_loaded_agent_saves_it_only_if_it_has_changed(self, valve, tmp_path):
        saver = dict(directory=tmp_path, unit="episodes", frequency=2)
        play(Agent.create(CONSTANT, valve, saver=saver), valve, 4)
        before = {x: x.read_bytes() for x in tmp_path.iterdir()}
        Agent.load(tmp_path, "agent-2").close()
        assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
        play(agent := Agent.load(tmp_path), valve, 1)
        agent.close()
        assert Agent.load(tmp_path).episodes == 5

    def test_episodes_that_wait_for_their_batch_are_saved(self, valve, tmp_path):
        agent = Agent.create("ppo", valve, batch_size=3, update_frequency=2)
        Runner(agent, valve).run(num_episodes=2)
        agent.save(tmp_path)
        agents = agent, Agent.load(tmp_path)
        for each in agents:
            each.experience(states=[[0.2]], actions=[1], terminal=[1], reward=[1.0])
            each.update()
        ours, loaded = (tropism.appraise(x.native, [0.2]).value for x in agents)
        assert (loaded, agents[1].native.steps) == (ours, 21)

    def test_a_dict_may_name_a_file(self, valve, tmp_path):
        (file := tmp_path / "agent.json").write_text(json.dumps(dict(CONSTANT, action_values=0)))
        assert Agent.create(dict(agent=str(file), action_values=1), valve).act([0.5]) == 1
        file.write_text(json.dumps(dict(agent=str(file))))
        with raises("in a circle"):
            Agent.create(str(file), valve)

    def test_a_batch_to_observe_is_for_all_by_default(self, valve):
        agent = Agent.create(CONSTANT, valve, parallel_interactions=2)
        agent.act([[0.1], [0.2]], parallel=[0, 1])
        agent.observe(reward=[1.0, 2.0], terminal=True)
        assert agent.episodes == 2

    def test_a_saver_does_not_overwrite(self, valve, tmp_path):
        shutil.copytree(SAMPLES / "saved-1", tmp_path, dirs_exist_ok=True)
        with raises("Agent.load"):
            Agent.create("ppo", valve, batch_size=1, saver=tmp_path)

    def test_tensorflows_files_point_to_retraining_and_onnx(self, valve, tmp_path):
        (tmp_path / "agent.json").write_text('{"agent": "ppo"}')
        with raises("Train the agent again.*ONNX"):
            Agent.load(tmp_path)
        with raises("ONNX"):
            Agent.create(CONSTANT, valve).save(tmp_path, format="saved-model")


class TestRunner:
    @pytest.mark.parametrize(
        ("limit", "counts"), [(dict(num_episodes=3), (3, 30)), (dict(num_timesteps=25), (3, 25))]
    )
    def test_limits_and_statistics(self, limit, counts):
        runner = Runner(CONSTANT, Valve)
        runner.run(**limit)
        assert (runner.episodes, runner.timesteps) == counts
        assert runner.episode_timesteps == [10, 10, counts[1] - 20]
        assert all(np.less(runner.episode_agent_seconds, runner.episode_seconds))

    def test_long_episodes_are_played_out_beside_short_ones(self):
        runner = Runner(CONSTANT, environments=[Environment.create(Valve, n) for n in (10, 2)])
        runner.run(num_episodes=4)
        assert runner.episode_timesteps == [2, 2, 2, 10]

    def test_an_environment_may_report_its_own_return(self):
        runner = Runner(CONSTANT, type("Own", (Valve,), {"episode_return": lambda self: 123.0}))
        runner.run(num_episodes=1)
        assert runner.episode_returns == [123]

    def test_by_updates(self):
        runner = Runner(dict(agent="ppo", batch_size=2), Valve)
        runner.run(num_updates=3)
        assert runner.episodes == 6

    def test_callbacks(self):
        runner, seen = Runner(CONSTANT, Valve), []

        def callback(runner, parallel):
            seen.append(runner.episodes)
            return len(seen) < 3

        runner.run(num_episodes=100, callback=callback, callback_episode_frequency=2)
        assert seen == [2, 4, 6]

    def test_an_evaluation_environment_saves_the_best(self, tmp_path):
        runner, scores = (
            Runner(CONSTANT, Valve, num_parallel=2, evaluation=True),
            iter([1, 3, 2, 0]),
        )
        judge = dict(evaluation_callback=lambda _: next(scores), save_best_agent=tmp_path)
        runner.run(num_episodes=4, **judge)
        assert (len(runner.episode_returns), runner.best_evaluation_score) == (4, 3)
        assert Agent.load(tmp_path, "best-model").episodes == 2
