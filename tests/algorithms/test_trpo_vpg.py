import numpy as np
import pytest

from tests.support import SMALL, Cue, arrays, train
from tropism import TRPO, VPG


def test_trpo_steps_to_just_within_the_bound():
    """From an even choice, the divergence of the new policy is known from its probabilities."""
    agent = train(Cue(), TRPO(network=SMALL, max_kl=0.02, damping=1e-3), 1)
    actor, cues = agent._core.learner.actor, {"observation": np.array([[-1.0, 7], [1, 7]], "f")}
    _, actions, log_p = actor.act(np.zeros((2, 0)), cues, np.ones((2, 2), bool), None)
    p = np.exp(log_p)
    kl = np.mean(-np.log(2) - (np.log(p) + np.log(1 - p)) / 2)
    assert actions.ravel().tolist() == [0, 1]
    assert 0.012 < kl <= 0.0205
    assert agent.metrics["kl"] == pytest.approx(kl, rel=0.03)


def test_vpg_without_a_baseline_has_no_critic_and_learns():
    agent = train(Cue(), VPG(network=SMALL, baseline=False, rollout_steps=16), 4000)
    assert not any("critic" in name for name in arrays(agent))
    assert Cue().score(agent) == 1
