"""Metrics, evaluations during training, and looking inside an agent."""

import itertools
import time

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tropism
from tests.support import SMALL, TWO, UNIT, Cue, Scripted, Spy, arrays, assert_same_arrays, train
from tests.support import resume as resume_run
from tropism import TropismError
from tropism.storage.runs import RunFolder

BARE = tropism.Network(hidden=())


def informed():
    def inform(t):
        extra = {"late": True} if t == 3 else {}
        return {"t": t, "plant": {"heat": np.float32(2 * t)}, "word": "x", "many": [1, 2], **extra}

    return Scripted(inform=inform)


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_numbers_in_info_become_metrics(mode):
    env = VectorWrapper(SyncVectorEnv([informed] * 2, autoreset_mode=mode)) if mode else informed()
    row = train(env, Spy(length=6), 6).metrics
    found = {name: x for name, x in row.items() if name.startswith("info/")}
    assert found == {"info/t": 2, "info/plant.heat": 4, "info/late": 1, "info/late/ever": 1}


def test_numbers_in_a_compiled_environments_info_become_metrics():
    class Informed(Cue):
        def step(self, state, action, key):
            return *super().step(state, action, key)[:-1], {"t": state[1], "many": jnp.ones(2)}

    assert train(Informed(4), Spy(), 8).metrics["info/t"] == 1.5


def test_the_time_is_put_down_to_the_part_that_took_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    row = train(Scripted(pay=lambda a, t: now.append(now.pop() + 0.5) or 1), Spy(), 8).metrics
    parts = [row[f"seconds_{name}"] for name in ("environment", "acting", "update")]
    assert (parts, row["steps_per_second"]) == ([4, 0, 0], 2)


def test_tensorboard_reads_each_row_once_after_a_resume(tmp_path):
    train(informed, Spy(length=125), 3000, out=tmp_path, callback=lambda row: True)
    resume_run(tmp_path, env=informed, algorithm=Spy(length=125))
    events, rows = EventAccumulator(str(tmp_path)).Reload(), RunFolder(tmp_path).rows()
    assert set(events.Tags()["scalars"]) == rows[-1].keys() - {"steps"}
    for name in ("return", "seconds", "info/t"):
        assert [event.step for event in events.Scalars(name)] == [1000, 2000, 3000]
        values = [event.value for event in events.Scalars(name)]
        assert values == pytest.approx([row[name] for row in rows])


@pytest.mark.filterwarnings("ignore:The untrained policy")  # It plays later, so it is paid more.
def test_evaluations_come_at_their_interval_and_at_the_end(tmp_path):
    scores = itertools.count(1.0)
    examiner = Scripted(pay=lambda action, t: next(scores), length=1)
    options = {"eval_env": examiner, "eval_every": 2000, "eval_episodes": 1}
    train(Scripted(), Spy(length=500), 7000, out=tmp_path, **options)
    found = [row.get("evaluation") for row in RunFolder(tmp_path).rows()]
    assert found == [None, found[1], None, found[1] + 1, None, found[1] + 2, found[1] + 3]


def test_evaluating_changes_no_weight_and_needs_an_environment_of_its_own(tmp_path):
    settings = tropism.PPO(network=BARE, epochs=1)
    kept = train("CartPole-v1", settings, 3000, out=tmp_path, eval_every=1)
    assert_same_arrays(kept, train("CartPole-v1", settings, 3000))
    assert tropism.load(tmp_path / "best.safetensors").steps in (1024, 2048, 3072)
    env = Scripted()
    with pytest.raises(TropismError, match="of its own"):
        train(env, Spy(), 8, eval_every=1)
    with pytest.raises(TropismError, match="separate"):
        train(env, Spy(), 8, eval_env=env)


def test_a_simulator_that_allows_one_instance_trains_without_evaluations(tmp_path):
    licences = [Scripted()]
    with pytest.warns(tropism.TropismWarning, match="No further environment"):
        agent = train(lambda: licences.pop(), Spy(), 8, envs=1, out=tmp_path)
    assert (agent.steps, "evaluation" in agent.metrics) == (8, False)


def test_a_target_return_stops_the_run_until_it_is_extended(tmp_path):
    assert train(Scripted, Spy(), 3000, target_return=3.1).steps == 3008
    assert train(Scripted, Spy(), 3000, target_return=3, out=tmp_path).steps == 1024
    assert resume_run(tmp_path, env=Scripted, algorithm=Spy()).steps == 1024
    assert resume_run(tmp_path, env=Scripted, algorithm=Spy(), steps=3000).steps == 3008


def with_outputs(agent, outputs):
    """Sets the head's biases, which are all that an untrained head has."""
    learner = agent._core.learner
    head = learner.flattened_actor.tree().head.output

    def change(x):
        return jnp.float32(outputs) if x is head.bias else 0 * x if x is head.weight else x

    learner.state = jax.tree.map(change, learner.state)
    return agent


def test_appraise_gives_probabilities_and_spreads_in_the_users_units():
    actions = spaces.Dict(
        bit=spaces.MultiBinary(1), speed=spaces.Box(10, 30, ()), tool=spaces.Discrete(3, start=5)
    )
    agent = tropism.Agent(tropism.PPO(network=BARE, initial_std=0.1), UNIT, actions)
    with_outputs(agent, [np.log(4), 0.5, np.log(3), 0, 9])
    found = tropism.appraise(agent, [0.0], mask={"tool": [1, 1, 0]})
    assert found.action == {"bit": [1], "speed": 25, "tool": 5}
    np.testing.assert_allclose(found.probabilities["action.tool"], [0.75, 0.25, 0], atol=1e-6)
    np.testing.assert_allclose(found.probabilities["action.bit"], [[0.2, 0.8]], atol=1e-6)
    assert found.std == {"action.speed": pytest.approx(1, rel=0.05)}
    assert (found.value, found.q_values) == (0, {})


def test_appraise_gives_the_q_value_of_changing_one_element():
    settings = tropism.DQN(network=BARE, dueling=False, scale_rewards=False, replay_capacity=99)
    agent = tropism.Agent(settings, UNIT, spaces.MultiDiscrete([2, 3]))
    found = tropism.appraise(
        with_outputs(agent, [0, 1, 2, 10, 20, 99]), [0.0], mask=[1, 1, 1, 1, 0]
    )
    assert (found.action.tolist(), found.value) == ([1, 1], 22)
    np.testing.assert_equal(found.q_values["action"], [[21, 22, np.nan], [12, 22, np.nan]])


def episode(action, reward, **more):
    steps = {"observations": [[0.0], [0.0]], "actions": [action], "rewards": [reward]}
    return {**steps, "terminated": True, **more}


@pytest.mark.parametrize("kind", [tropism.PPO, tropism.TRPO])
def test_the_gradient_of_an_even_choice(kind):
    """With advantages of 1 and -1, a logit's slope is a half. The critic's is minus its error."""
    agent = tropism.Agent(kind(network=BARE, scale_rewards=False), UNIT, TWO)
    before = arrays(agent)
    found = tropism.gradients(agent, [episode(0, 1.0), episode(1, 5.0)])
    np.testing.assert_allclose(found.layers["actor/head/output/bias"], [0.5, -0.5], rtol=1e-4)
    np.testing.assert_allclose(found.layers["critic/output/bias"], [-3], rtol=1e-4)
    assert found.terms["value_loss"] == pytest.approx((1 + 25) / 4)
    assert found.terms["entropy"] == pytest.approx(np.log(2))
    assert "norm of critic/output/bias" in str(found)
    assert_same_arrays(before, agent)


def test_the_gradient_of_a_q_value():
    settings = tropism.DQN(network=BARE, dueling=False, scale_rewards=False, replay_capacity=99)
    agent = with_outputs(tropism.Agent(settings, UNIT, TWO), [0, 7, 1])
    found = tropism.gradients(agent, [episode(1, 4.0)])
    assert found.layers["actor/head/output/bias"].tolist() == [0, 0, -3]
    assert found.terms["q_loss"] == 4.5


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no episodes"),
        ([{"actions": [0]}], "no 'observations'"),
        ([episode(0, 1), episode(2, 1)], "episode 1, at step 0: action must be"),
        ([episode(0, 1, observations=[[0.0]])], "1 actions but 1 observations"),
        ([episode(0, 1, observations=[[np.nan], [0.0]])], "step 0: observation must be finite"),
        ([episode(0, 1, masks=[[0, 1], None])], "its mask forbids"),
    ],
)
def test_episodes_that_do_not_fit_are_refused(episodes, message):
    with pytest.raises(TropismError, match=message):
        tropism.gradients(tropism.Agent(tropism.PPO(network=SMALL), UNIT, TWO), episodes)


class Painted(Scripted):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), 60 * self.t, np.uint8)


@pytest.mark.parametrize("name", ["episode.gif", "episode.mp4"])
@pytest.mark.filterwarnings("ignore:os.fork", "ignore::ResourceWarning")
def test_a_video_has_a_frame_for_each_observation(tmp_path, name):
    imageio = pytest.importorskip("imageio.v2")
    assert tropism.evaluate(lambda x: 0, Painted, episodes=2, video=tmp_path / name).mean == 3
    levels = [frame[..., 0].mean() for frame in imageio.mimread(tmp_path / name)]
    np.testing.assert_allclose(levels, [0, 60, 120, 180], atol=3)
    for env in (Painted(), "tropism/CartPole-v1", gym.make("CartPole-v1")):
        with pytest.raises(TropismError, match="draws itself"):
            tropism.evaluate(lambda x: 0, env, video=tmp_path / name)
