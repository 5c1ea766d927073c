"""Against real Jumanji."""

import jax
import numpy as np
import pytest

import tropism
from tests.support import SMALL, Spy, assert_same_arrays, resume, train
from tropism.envs.factory import as_compiled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def jumanji():
    return pytest.importorskip("jumanji")


def tour(jumanji):
    from jumanji.environments.routing.tsp.generator import UniformGenerator

    return jumanji.make("TSP-v1", generator=UniformGenerator(4))


def test_wrappers_leave_final_observations_intact_and_masks_hold(jumanji):
    from jumanji.wrappers import VmapAutoResetWrapper

    train(VmapAutoResetWrapper(tour(jumanji)), Spy(length=12), 24, envs=2, eval_episodes=0)
    rows = Spy.take()
    assert rows.terminated.tolist() == [False, False, False, True] * 3
    tours = rows.action.reshape(3, 4)
    np.testing.assert_array_equal(np.sort(tours), [range(4)] * 3)
    np.testing.assert_array_equal(rows.next_observation["observation.trajectory"][3::4], tours)
    assert rows.observation["observation.position"][0] == -1  # Outside Jumanji's own spec.


@pytest.mark.parametrize(
    ("name", "options", "ends"),
    [
        ("Sudoku-very-easy-v0", {}, (True, False)),  # A mask of triples.
        ("Tetris-v0", {"time_limit": 3}, (True, False)),  # A mask of pairs.
        ("LevelBasedForaging-v0", {"time_limit": 3}, (False, True)),  # Two agents.
    ],
)
def test_a_random_policy_is_legal_in_the_librarys_own_loop(jumanji, name, options, ends):
    """The policy reads Jumanji's own observations, and the adapter must follow every step."""
    env, key = jumanji.make(name, **options), jax.random.PRNGKey(0)
    adapted, own_step = as_compiled(env), jax.jit(env.step)
    policy = tropism.random_policy(adapted.observation_space, adapted.action_space)
    (own_state, timestep), (state, *_) = jax.jit(env.reset)(key), adapted.reset(key)
    while not timestep.last():
        action = own_action = policy(timestep.observation)
        mask = np.asarray(timestep.observation.action_mask)
        if mask.ndim == 3:
            own_action = np.array(np.unravel_index(action, mask.shape))
        assert mask[tuple(own_action)] if not ends[1] else mask[[0, 1], own_action].all()
        own_state, timestep = own_step(own_state, own_action)
        state, observation, reward, *flags, _ = adapted.step(state, action, key)
        for field, value in observation.items():
            np.testing.assert_array_equal(value, getattr(timestep.observation, field))
        assert reward == timestep.reward.sum()
    assert tuple(flags) == ends


@pytest.mark.long
def test_ppo_learns_and_resumes_exactly(jumanji, tmp_path):
    from jumanji.environments.packing.knapsack.generator import RandomGenerator

    env = jumanji.make("Knapsack-v1", generator=RandomGenerator(5, 1.0))
    settings = tropism.PPO(network=SMALL, learning_rate=3e-3)
    whole = train(env, settings, 40_000, eval_episodes=0)
    train(env, settings, 40_000, eval_episodes=0, out=tmp_path, callback=lambda row: True)
    assert_same_arrays(resume(tmp_path, env=env), whole)
    result = tropism.compare({"agent": whole, "random": "random"}, env, episodes=100)
    assert result.difference("agent", "random").low > 0


def test_a_choice_with_no_legal_option_does_not_stop_the_episode(jumanji):
    from jumanji.wrappers import Wrapper

    class Blocked(Wrapper):
        def step(self, state, action):
            state, timestep = self._env.step(state, action)
            observation = timestep.observation._replace(action_mask=np.zeros(4, bool))
            return state, timestep.replace(observation=observation)

    train(Blocked(tour(jumanji)), Spy(length=12), 12, envs=1, eval_episodes=0)
    rows = Spy.take()
    assert (~rows.first).any()
    assert (rows.mask[~rows.first] == [True, False, False, False]).all()
