"""The public `Policy` class."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import jax
import numpy as np
from numpy.typing import NDArray

from tropism.core.jit_arguments import Flattened
from tropism.nn.backbone import Backbone
from tropism.nn.heads import UniformHead
from tropism.nn.network import Network
from tropism.nn.normalization import Normalizer
from tropism.policy.actor import Actor
from tropism.policy.host import HostActor
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.validation import read_observation
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count


class Policy:
    """A frozen copy of what an agent has learned, made by `Agent.policy`.

    Call it with a raw observation to get a legal action in your units. It keeps its recurrent
    state, so call `reset` at the start of each episode, and use one `copy` for each simulator.
    """

    longest_episode = 0
    """The length of the longest training episode, from which `evaluate` sets its step limit."""
    team: tuple[Any, Any] | None = None
    """For a member of a team, its name and the team's policy."""

    def __init__(self, actor: Actor, masked: Collection[str], seed: int | None) -> None:
        self._actor, self._seed = actor, seed
        self._act = HostActor(Flattened.of(actor), 1, noisy=seed is not None)
        self._problem = Problem(actor.normalizer.space, actor.actions, envs=1)
        self._masked = sorted(masked)
        self._rng = None if seed is None else np.random.default_rng(seed)
        space = actor.normalizer.space
        self._fields = space.arrays(space.zeros(1))[: len(space.packs)]
        self.reset()

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return self._problem.observations.gymnasium

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self._problem.actions.gymnasium

    def reset(self) -> None:
        """Reset the recurrent state for a new episode."""
        self._carry = np.zeros((1, self._act.carry_size), np.float32)

    @property
    def carry(self) -> NDArray[np.float32]:
        """The policy's memory, as a vector. Assign an earlier value to continue from there."""
        return self._carry[0].copy()

    @carry.setter
    def carry(self, carry: Any) -> None:
        if np.shape(carry) != self._carry.shape[1:]:
            raise TropismError(f"carry needs shape {self._carry.shape[1:]}, got {np.shape(carry)}.")
        self._carry = np.array(carry, np.float32)[None]

    def copy(self, *, seed: int = 0) -> Self:
        """Return a copy at the start of an episode. If it samples, `seed` selects its noise."""
        copy_seed = None if self._seed is None else hash((self._seed, seed)) % 2**63
        copy = type(self)(self._actor, self._masked, copy_seed)
        copy.longest_episode = self.longest_episode
        return copy

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        valid: bool | None = None,
        max_items: int | Mapping[str, int] | None = None,
    ) -> None:
        """Write the whole policy as ONNX or as C, after checking that it acts in the same way.

        docs/export.md and docs/c.md describe the two formats.

        Args:
            path: The file to write. With the suffix `.c` it is C, and has a header beside it.
            valid: Whether an ONNX file has the output `valid`, which is false for an input that the
                policy would refuse. By default it has one if there are masks or continuous actions.
            max_items: For C, the most items in a set whose size varies: one number, or one by path.
        """
        from tropism.policy.export.formats import export

        noisy = self._seed is not None
        export(self._actor, self._masked, Path(path).expanduser(), noisy, valid, max_items)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the policy for another process. To store a policy, save its agent instead."""
        state = {name: getattr(self, name) for name in ("_carry", "_rng", "longest_episode")}
        return type(self), (self._actor, self._masked, self._seed), state

    def __call__(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None
    ) -> Any:
        """Return the action for one observation.

        The action mask is `mask`, or else `observation["action_mask"]`, or else
        `info["action_mask"]`. A policy that was trained with masks refuses a call without one.
        """
        checked = read_observation(self._problem, observation, info, mask, self._masked)
        for buffer, field in zip(self._fields, checked.fields):  # noqa: B905
            buffer[0] = field
        fields = self._fields + [rows[None] for rows in checked.fields[len(self._fields) :]]
        legal = None if checked.mask is None else checked.mask[None]
        noise = None if self._rng is None else draw_noise(self._rng, 1, self._act.noise_size)
        before = self._carry
        self._carry, action = self._act(before, fields, legal, noise)
        return self._act.to_user(self._act.executed(before, action))[0]


def draw_noise(rng: np.random.Generator, count: int, size: int) -> NDArray[np.float32]:
    return rng.random((count, size), np.float32) + np.float32(2.0**-26)


def reseed(policy: Policy, seed: int) -> None:
    """Give a policy that samples a new stream of noise."""
    if policy._rng is not None:
        policy._rng = np.random.default_rng(seed)


def actor_of(policy: Policy) -> tuple[Actor, list[str]]:
    """Return the policy's actor, and the action leaves for which it needs a mask."""
    return policy._actor, policy._masked


def problem_of(policy: Policy) -> Problem:
    """Return the spaces as the policy reads them."""
    return policy._problem


def random_policy(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    *,
    seed: int = 0,
    network: Network | None = None,
) -> Policy:
    """Return a policy that picks uniformly among the legal actions, as a baseline for `evaluate`.

    An unbounded continuous action is drawn within 1 of 0, or within 2 of its only bound. A
    `network` declares any pointers, pairs, missing values and ignored fields, as for training.
    """
    network = network or Network()
    problem = Problem(Space(observation_space, ignore=network.ignore), ActionSpace(action_space), 1)
    return uniform_policy(network.read(problem), read_count("seed", seed, minimum=0))


def uniform_policy(problem: Problem, seed: int) -> Policy:
    space, actions = problem.observations.for_policy, problem.actions
    settings = Network(hidden=(), item_size=2, item_layers=0)
    backbone = Backbone(settings, space, jax.random.key(0, impl="threefry2x32"))
    normalizer = Normalizer.initial(space, enabled=False)
    return Policy(Actor(normalizer, backbone, UniformHead(actions), actions, scaled=True), (), seed)
