"""Acting in NumPy gives what the same function gives through XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tests.support import Tangle
from tropism import PPO, Network
from tropism.backends.numpy_backend import Program
from tropism.backends.tracing import Unsupported, trace
from tropism.core.jit_arguments import Flattened
from tropism.nn.layers import ACTIVATIONS
from tropism.policy.host import HostActor
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

RNG = np.random.default_rng(0)


def in_numpy(function, weight, x):
    return Program(trace(function, weight, x), 1).bind([weight])(x)[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_translates(name):
    x, weight = np.array([[-200.0, -1, 0, 0.5, 200]], "f"), np.eye(5, dtype="f")
    found = in_numpy(lambda weight, x: ACTIVATIONS[name](x @ weight), weight, x)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, ACTIVATIONS[name](x), atol=1e-6, rtol=1e-6)


def test_work_on_the_weights_alone_is_done_once():
    graph = trace(lambda weight, x: jnp.exp(weight).sum() * x, np.ones(99, "f"), np.ones(2, "f"))
    assert Program(graph, 1).work == 2


def test_an_unknown_operation_is_named():
    with pytest.raises(Unsupported, match="sort"):
        in_numpy(lambda weight, x: jnp.sort(x), np.ones(1, "f"), np.ones(3, "f"))


IMAGE = spaces.Dict(screen=spaces.Box(0, 255, (2, 14, 15), np.uint8), x=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("observations", "settings", "translates"),
    [
        (Tangle.observation_space, PPO(network=Network(recurrent="lstm")), True),
        (
            IMAGE,
            PPO(network=Network(recurrent="gru", layer_norm=True), distribution="squashed"),
            True,
        ),
        (IMAGE, PPO(distribution="beta"), False),
    ],
)
@pytest.mark.parametrize("noisy", [True, False])
def test_the_host_actor_is_the_actor(observations, settings, translates, noisy):
    space, actions = Space(observations), ActionSpace(Tangle.action_space)
    state = jax.eval_shape(lambda: settings.init(Problem(space, actions, 1), jax.random.key(0)))
    actor = jax.tree.map(lambda x: RNG.normal(0, 0.2, x.shape).astype("f"), state.actor)
    actor = actor.with_normalizer(jax.tree.map(lambda x: 50 + abs(x), actor.normalizer))
    fields = {
        name: RNG.integers(2, size=x.shape).astype(x.dtype) for name, x in space.zeros(4).items()
    }
    carry = RNG.normal(size=(4, actor.carry_size)).astype("f")
    mask = np.tile(np.arange(actions.mask_size) % 3 > 0, (4, 1))
    noise = RNG.uniform(0.01, 0.99, (4, actor.noise_size)).astype("f") if noisy else None

    host = HostActor(Flattened.of(actor), 4, noisy=noisy, scored=True)
    assert isinstance(host._program((True,)).bind, functools.partial) != translates
    expected = jax.jit(type(actor).act)(actor, carry, fields, mask, noise)
    for ours, theirs in zip(host(carry, list(fields.values()), mask, noise), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("transform", "in_advance"),
    [
        (lambda noise: jnp.log(noise[:, :2]) * 2, True),
        (lambda noise: noise.reshape(-1, 3, 1).argmax(1).astype("f") / 4, True),
        (lambda noise: noise.argmax(0)[:, None].astype("f")[: len(noise)], False),
        (lambda noise: noise.sum(0, keepdims=True) + noise, False),
        (lambda noise: noise.T.T * np.arange(len(noise), dtype="f")[:, None], False),
    ],
)
def test_noise_that_is_prepared_for_many_steps_gives_each_steps_result(
    transform, in_advance, batch
):
    def function(weight, x, noise):
        return weight * x + transform(noise)

    weight, x, noise = np.float32([[2]]), np.ones((batch, 1), "f"), RNG.random((5, batch, 3), "f")
    program = Program(trace(function, weight, x, noise[0]), 1, ahead=True)
    prepared = program.prepare(noise.reshape(-1, 3))
    for step, rows in enumerate(noise):
        own = [y[step * batch :][:batch] for y in prepared]
        expected = function(weight, x, rows)
        np.testing.assert_allclose(program.bind([weight])(x, *own)[0], expected, atol=1e-5)
    if in_advance:
        np.testing.assert_allclose(prepared[0][:batch], transform(noise[0]), rtol=1e-6)


@pytest.mark.parametrize("most", [0, 10**6])
@pytest.mark.parametrize("at", [(2, slice(None)), (np.array([0, 4]), np.arange(2))])
def test_an_index_selects_the_noise_that_was_set_last(monkeypatch, most, at):
    monkeypatch.setattr("tropism.policy.host._MAX_PREPARED", most)
    problem = Problem(Space(spaces.Box(-1, 1, (3,))), ActionSpace(spaces.Box(-1, 1, (2,))), 2)
    state = jax.eval_shape(lambda: PPO().init(problem, jax.random.key(0)))
    actor = jax.tree.map(lambda x: RNG.uniform(0.1, 0.2, x.shape).astype("f"), state.actor)
    host = HostActor(Flattened.of(actor), 2, noisy=True)
    inputs = np.zeros((2, 0), "f"), [np.ones((2, 3), "f")], None
    for noise in RNG.uniform(0.01, 0.99, (2, 5, 2, host.noise_size)).astype("f"):
        host.set_noise(noise)
        np.testing.assert_array_equal(host(*inputs, at)[1], host(*inputs, noise[at])[1])


def test_two_bindings_keep_their_own_weights():
    x, first, second = np.ones((2, 3), "f"), np.float32([1, 2, 3]), np.float32([4, 5, 6])
    program = Program(trace(lambda weight, x: x + jnp.square(weight), first, x), 1)
    calls = [program.bind([weight]) for weight in (first, second)]
    assert [call(x)[0][1].tolist() for call in calls] == [[2, 5, 10], [17, 26, 37]]
