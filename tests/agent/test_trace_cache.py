"""A cached trace is used where nothing has changed, and never where something has."""

import functools
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import tropism
from tests.support import SMALL, TWO, UNIT
from tropism.agent import trace_cache
from tropism.agent.trace_cache import cache_trace
from tropism.algorithms import ppo
from tropism.core import robust_moments
from tropism.core.jit_arguments import Flattened
from tropism.nn import layers
from tropism.utils import runtime


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Returns a function that calls a fresh `jit`, and tells whether that had to trace."""
    monkeypatch.setattr(runtime, "use_cache", lambda: tmp_path)

    def call(tree):
        traced = []

        def double(flat):
            traced.append(True)
            return jax.tree.map(lambda x: x + x, flat)

        result = jax.jit(cache_trace(double))(given := Flattened.of(tree))
        assert result.treedef is given.treedef
        np.testing.assert_array_equal(result.leaves[0], 2 * given.leaves[0])
        return bool(traced)

    return call


def actor(observed=UNIT, **network):
    settings = tropism.PPO(network=SMALL.replace(**network))
    return tropism.Agent(settings, observed, TWO)._core.learner.actor


def test_a_trace_is_loaded_only_for_the_same_structure(traces):
    assert [traces(actor()), traces(actor())] == [True, False]
    assert traces(actor(activation="relu"))
    assert traces(actor(hidden=(17,)))
    assert traces(actor(type(UNIT)(-1, 2, (1,))))
    with jax.default_matmul_precision("highest"):
        assert traces(actor())
    assert not traces(actor())


def test_no_module_of_ours_turns_the_cache_off(traces):
    for module in pkgutil.walk_packages(tropism.__path__, "tropism."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    assert [traces(actor()), traces(actor())] == [True, False]


def test_a_damaged_entry_is_replaced(traces, tmp_path):
    traces(actor())
    (file,) = tmp_path.glob("*.trace")
    file.write_bytes(file.read_bytes()[:-9])
    assert [traces(actor()), traces(actor())] == [True, False]


def test_the_least_recently_used_entries_are_removed(traces, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "_MAX_ENTRIES", 2)
    for size in (1, 2, 3):
        traces([np.ones(size, "f")])
    assert len(list(tmp_path.glob("*.trace"))) == 2


def test_a_users_module_is_never_cached(traces, tmp_path):
    class Own(eqx.Module):
        weight: np.ndarray

    assert traces(Own(np.ones(1, "f")))
    assert traces(actor(torso=eqx.nn.Lambda(lambda x: x)))
    assert not list(tmp_path.glob("*.trace"))


@optax.inject_hyperparams
def own_optimizer(learning_rate):
    return optax.sgd(learning_rate)


def test_a_users_function_inside_a_librarys_decorator_is_never_cached(traces, tmp_path):
    traces([np.ones(1, "f"), jax.tree_util.Partial(own_optimizer)])
    assert not list(tmp_path.glob("*.trace"))
    traces([np.ones(1, "f"), jax.tree_util.Partial(optax.sgd)])
    assert list(tmp_path.glob("*.trace"))


def test_the_arguments_of_a_partial_function_are_in_the_key(traces, monkeypatch):
    tree, traced = actor(), []
    for slope in (0.1, 0.2, 0.1):
        leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        monkeypatch.setitem(layers.ACTIVATIONS, "tanh", leaky)
        traced.append(traces(tree))
    assert traced == [True, True, False]


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(robust_moments, "CLIP", 5.0),
        lambda patch: patch.setattr(ppo, "clipped_objective", lambda *_: 0),
        lambda patch: patch.setattr(ppo.PPO, "_actor_loss", lambda *_: 0),
        lambda patch: patch.setitem(layers.ACTIVATIONS, "tanh", lambda x: x),
        lambda patch: patch.setitem(layers.ACTIVATIONS, "tanh", jax.nn.relu),
        lambda patch: patch.setitem(layers.ACTIVATIONS, "tanh", jax.jit(lambda x: x)),
        lambda patch: patch.setattr(runtime, "IMPORT_TIME", 0.0),
        lambda patch: patch.setattr(jax, "__version__", "99"),
    ],
)
def test_changed_code_does_not_load_it(traces, patch):
    tree = actor()
    traces(tree)
    with pytest.MonkeyPatch.context() as context:
        patch(context)
        assert traces(tree)
    assert not traces(tree)


PROGRAM = """
import jax, tropism
lowered = []
listen = jax.monitoring.register_event_duration_secs_listener
listen(lambda *_, **details: lowered.append(details.get("fun_name")))
settings = tropism.PPO(network=tropism.Network((4,)), rollout_steps=8, epochs=1)
agent = tropism.train("CartPole-v1", settings, steps=64, progress=False, eval_episodes=0)
print("jit(flat)" in lowered, agent.metrics["policy_loss"], agent.metrics["value_loss"])
"""


@pytest.mark.slow
def test_a_later_process_loads_the_update_unless_the_source_has_changed(tmp_path):
    package = shutil.copytree(Path(tropism.__file__).parent, tmp_path / "tropism")
    variables = {**os.environ, "TROPISM_CACHE": str(tmp_path / "cache")}

    def run():
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).split()

    first, later = run(), run()
    assert (first[0], later) == ("True", ["False", *first[1:]])
    source = package / "algorithms" / "ppo.py"
    source.write_text(source.read_text().replace('"policy_loss": -s', '"policy_loss": 7 - s'))
    assert float(run()[1]) == pytest.approx(float(first[1]) + 7)
