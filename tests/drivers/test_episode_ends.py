"""What may come with a terminal step, and what follows an aborted episode."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import tropism
from tests.support import UNIT, Cue, Scripted, Spy, resume, train
from tropism import TropismError

SPACE = spaces.Dict(x=spaces.Box(0, 9, (1,)), t=spaces.Discrete(3))
LAST = {
    "nothing": (None, [2, 2]),
    "no reading": ({"x": None, "t": 2}, [2, 2]),
    "NaN": ({"x": [np.nan], "t": 1}, [2, 1]),
    "one over": ({"x": [3.0], "t": 3}, [3, 2]),
    "a missing field": ({"x": [3]}, [2, 2]),
}


def ending_with(last, ends=(True, False)):
    def observe(t):
        return last if t == 3 else {"x": np.float32([t]), "t": t}

    return Scripted(observe, ends=ends, observation_space=SPACE)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("name", LAST)
def test_a_bad_field_of_a_terminal_step_keeps_its_last_value(name, mode):
    last, expected = LAST[name]
    env = ending_with(last)
    Spy.take()
    train(
        VectorWrapper(SyncVectorEnv([lambda: env], autoreset_mode=mode)) if mode else env, Spy(), 8
    )
    rows = Spy.take()
    assert rows.terminated[2]
    assert [rows.next_observation[f"observation.{key}"][2].item() for key in "xt"] == expected


@pytest.mark.parametrize("name", LAST)
def test_a_truncated_step_needs_its_observation(name):
    with pytest.raises(TropismError, match=r"at step 3.*observation"):
        train(ending_with(LAST[name][0], ends=(False, True)), Spy(), 8)


@pytest.mark.filterwarnings("ignore:.*learned nothing")
def test_a_run_resumes_just_after_such_a_step(tmp_path):
    train(ending_with(None), Spy(), 8, out=tmp_path, eval_episodes=0, max_seconds=0)
    for steps in (2, 3, 4):
        again = resume(tmp_path, env=ending_with(None), algorithm=Spy(), max_seconds=0)
        assert again.steps == steps


class Fading(Cue):
    def _show(self, cue, t):
        return jnp.array([jnp.where(t == self.length, jnp.nan, t), 7.0])


def test_nan_on_a_terminal_step_of_a_compiled_environment():
    Spy.take()
    train(Fading(3), Spy(), 8, envs=1)
    assert Spy.take().next_observation["observation"][:4, 0].tolist() == [1, 2, 2, 1]
    with pytest.raises(TropismError, match=r"at step 3.*must be finite"):
        train(Fading(3, terminated=False, truncated=True), Spy(), 8, envs=1)


def test_after_an_aborted_episode_the_agent_explores_anew(tmp_path):
    def tried(aborts, **options):
        with tropism.Agent(Spy(), UNIT, UNIT, **options) as agent:
            return [(agent.act([0]).item(), agent.abort_episode())[0] for _ in range(aborts)]

    inside = [action for action in tried(20) if abs(action) < 1]
    assert len(set(inside)) == len(inside) > 5
    assert tried(20) == tried(20)
    restarted = [x for _ in range(8) for x in tried(1, out=tmp_path) if abs(x) < 1]
    assert len(set(restarted)) == len(restarted) > 2
