"""Random nested spaces, from acting to a saved file and back."""

import hypothesis
import pytest
from gymnasium.utils.env_checker import data_equivalence

import tropism
from tests.strategies import nested_spaces
from tests.support import TWO, assert_same_arrays

SETTINGS = tropism.PPO(network=tropism.Network(hidden=(), recurrent="gru", recurrent_size=2))


@pytest.mark.slow
@hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])
@hypothesis.given(nested_spaces, nested_spaces)
def test_an_agent_acts_within_its_space_and_the_same_after_loading(tmp_path_factory, seen, actions):
    agent, path = tropism.Agent(SETTINGS, seen, actions), tmp_path_factory.mktemp("any") / "agent"
    agent.save(path)
    loaded = tropism.load(path)
    loaded._core.learner.problem.require_spaces(seen, actions)
    assert_same_arrays(agent, loaded)
    for seed in range(3):
        # Made as actions are, since Gymnasium cannot sample the widest bounds.
        observation = tropism.random_policy(TWO, seen, seed=seed)(0)
        played = [a.policy(deterministic=False, seed=seed)(observation) for a in (agent, loaded)]
        assert played[0] in actions
        assert data_equivalence(*played, exact=True)
        vector = agent._core.learner.problem.actions.to_vector(played[0], scaled=True)
        (again,) = agent._core.learner.problem.actions.write(vector[None], scaled=True)
        assert again in actions
