import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, Spy, arrays, assert_same_arrays, timeless, train
from tropism import TropismError
from tropism.envs.compiled.base import pack
from tropism.storage.runs import RunFolder


class Counter:
    """A plain class. At step `fault_at` of an episode, `fault` goes wrong."""

    observation_space = spaces.Dict(t=spaces.Box(0, 9, ()), gear=spaces.Discrete(2))
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, fault=None, fault_at=2, length=3):
        self.fault, self.fault_at, self.length = fault, fault_at, length

    def spoil(self, name, t, good, bad):
        return jnp.where(t == self.fault_at, bad, good) if self.fault == name else good

    def show(self, t):
        return {"t": self.spoil("t", t, t, jnp.nan), "gear": self.spoil("gear", t, 0, 2)}

    def action_masks(self, t):
        return self.spoil(
            "mask", t, self.spoil("logits", t, jnp.arange(2) == t % 2, -jnp.inf), False
        )

    def reset(self, key):
        return 0, self.show(0), {}

    def step(self, t, action, key):
        t = t + 1.0  # The state starts as an int.
        return (
            t,
            self.show(t),
            self.spoil("reward", t, action, jnp.inf),
            False,
            t == self.length,
            {},
        )


def test_transitions_masks_and_offsets():
    agent = train(Counter(), Spy(), 32, envs=2)
    rows, t = Spy.take(1), np.arange(16) % 3
    np.testing.assert_array_equal(rows.observation["observation.t"], t)
    np.testing.assert_array_equal(rows.next_observation["observation.t"], t + 1)
    np.testing.assert_array_equal(rows.reward, 5 + t % 2)
    np.testing.assert_array_equal([rows.first, rows.truncated], [t == 0, t == 2])
    assert [agent.metrics[name] for name in ("episodes", "return", "length")] == [10, 16, 3]
    with pytest.raises(TropismError, match="mask for action is missing"):
        agent.policy()({"t": 0, "gear": 0})


def test_no_legal_action_on_a_final_observation_terminates():
    train(Counter("mask", fault_at=3), Spy(), 8, envs=1)
    assert np.flatnonzero(Spy.take().terminated).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("fault", "step", "message"),
    [
        ("t", 2, r"observation\.t must be finite"),
        ("t", 0, r"observation\.t must be finite"),
        ("gear", 3, r"observation\.gear must be whole"),
        ("reward", 2, "reward must be finite"),
        ("mask", 2, "no legal action"),
        ("logits", 1, "must hold 1 or True"),
    ],
)
def test_a_fault_skips_the_update_and_is_raised_afterwards(fault, step, message):
    env = Counter(fault, step)
    settings = tropism.PPO(network=SMALL, rollout_steps=4) if step == 0 else Spy()
    agent = tropism.Agent(settings, env.observation_space, env.action_space, envs=2)
    before = arrays(agent)
    with pytest.raises(TropismError, match=f"environment 0, at step {step} of.*{message}"):
        train(env, agent, 100, envs=2)
    assert_same_arrays(before, agent)
    assert agent.updates == 0


def test_a_space_may_be_a_property_that_computes_in_jax():
    class Computed(Counter):
        action_space = property(lambda env: spaces.Discrete(int(jnp.ones(2).sum()), start=5))

    assert pack(Computed()).rest == pack(Counter()).rest


def test_a_replaced_constant_is_not_hidden_by_a_compiled_program():
    options = {"prices": np.array([1.0, 2.0]), "bonus": 0.0}

    class Priced(Counter):
        def step(self, t, action, key):
            t, observation, _, *rest = super().step(t, action, key)
            return (
                t,
                observation,
                jnp.asarray(options["prices"])[action - 5] + options["bonus"],
                *rest,
            )

    def earned():
        return train(Priced(), Spy(), 8, envs=1).metrics["return"]

    assert earned() == 4
    options["prices"] = np.array([10.0, 2.0])
    assert earned() == 22
    options["bonus"] = 1.0
    assert (
        earned() == tropism.evaluate(lambda x: 5 + int(x["t"]) % 2, Priced(), episodes=1).mean == 25
    )
    assert pack(Priced()).rest == pack(Priced()).rest


def test_an_array_that_was_changed_in_place_is_seen(monkeypatch):
    prices = np.array([1.0, 2.0])

    class Priced(Counter):
        def step(self, t, action, key):
            t, observation, _, *rest = super().step(t, action, key)
            return t, observation, jnp.asarray(prices)[action - 5], *rest

    cached = [jax.make_jaxpr(lambda: jnp.asarray(prices))()]
    monkeypatch.setattr(jax, "clear_caches", cached.clear)  # Or every later test would compile.
    before = pack(Priced()).rest
    assert cached
    prices[0] = 10
    assert pack(Priced()).rest != before


def test_a_mask_that_only_step_gives_is_missing_after_a_reset():
    class Late(Counter):
        action_masks = None

        def step(self, t, action, key):
            return *super().step(t, action, key)[:-1], {"action_mask": jnp.ones(2, bool)}

    with pytest.raises(TropismError, match="mask for action is missing"):
        train(Late(), Spy(), 8)


def test_a_wrong_shape_or_signature_is_refused():
    class Wide(Counter):
        def show(self, t):
            return {"t": jnp.zeros(2), "gear": 0}

        def action_masks(self, t):
            return None

    class Short(Counter):
        def reset(self, key):
            return 0, self.show(0)

    with pytest.raises(TropismError, match=r"observation\.t has shape \(2,\)"):
        train(Wide(), Spy(), 8)
    with pytest.raises(TropismError, match=r"reset must return \(state, observation, info\)"):
        train(Short(), Spy(), 8)


def test_rows_computed_ahead_are_those_that_a_callback_sees(tmp_path):
    watched, settings = [], tropism.PPO(network=SMALL, rollout_steps=4)
    one_by_one = train(Counter(), settings, 9500, envs=2, callback=watched.append)
    ahead = train(Counter(), settings, 9500, envs=2, out=tmp_path, eval_episodes=0)
    assert timeless(RunFolder(tmp_path).rows()) == timeless(watched)
    assert [row["steps"] for row in watched] == [*range(1000, 9001, 1000), 9504]
    assert_same_arrays(arrays(one_by_one), ahead)
