"""`check`: tries an environment with random actions, and says what training would meet."""

import copy
import dataclasses
import functools
import hashlib
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from tropism.algorithms import CATALOG
from tropism.core.types import HostArray
from tropism.envs import rng_state
from tropism.envs.factory import CompiledEnvs, on_host, open_envs
from tropism.envs.host import EnvList, HostEnvs, refuse_running_statistics, single_envs
from tropism.evaluation import field_checks
from tropism.evaluation.model_summary import describe_leaf
from tropism.nn.field_warnings import named_elements
from tropism.nn.network import Network
from tropism.policy.random_policy import random_policy
from tropism.spaces.leaf import Leaf, format_numbers
from tropism.spaces.masks import find_mask
from tropism.spaces.space import Problem
from tropism.spaces.validation import (
    TimeStep,
    locate_error,
)
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count, read_number

Opening = Callable[[int], AbstractContextManager[HostEnvs | CompiledEnvs]]
"""Opens the environment anew, with this many copies if it can be copied."""

_OTHER_SEED = 10**6
_MOST_SAMPLED = 512
"""The values of a field with up to this many elements are kept, to look for codes among them."""
_BLURRED = (
    "varies by less than a hundred-thousandth of its size, which 32-bit floats hardly resolve."
)


@dataclasses.dataclass(repr=False)
class Findings:
    """What `check` found. Printing it gives the report."""

    facts: list[str]
    warnings: list[str]
    """What may slow learning down, or is probably not meant."""
    errors: list[str]
    """What would stop training."""

    def __repr__(self) -> str:
        issues = [f"Warning: {x}" for x in self.warnings] + [f"Error: {x}" for x in self.errors]
        return "\n".join([*self.facts, "", *(issues or ["No problem was found."])])


def check(
    env: Any,
    *,
    steps: int = 5000,
    max_seconds: float | None = 30.0,
    env_kwargs: Mapping[str, Any] | None = None,
    missing: Mapping[str, float | None] | None = None,
) -> Findings:
    """Play random legal actions for `steps`, or for `max_seconds` if that is less, and report.

    `env` and `env_kwargs` are as for `train`, and `missing` as for `Network`. Some of the steps are
    then played again, to see whether they repeat. An exception in the environment passes through.
    """
    steps, seconds = read_count("steps", steps), read_number("max_seconds", max_seconds, 0)
    opening = functools.partial(open_envs, env, None, kwargs=env_kwargs)
    codes = Network(missing=missing or {}).missing
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TropismWarning)
        found = _check(opening, steps, seconds, codes)
    for warning in caught:
        if warning.category is TropismWarning:
            found.warnings.append(str(warning.message))
        else:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
    found.warnings = [redact(text, env_kwargs) for text in dict.fromkeys(found.warnings)]
    found.errors = [redact(text, env_kwargs) for text in found.errors]
    return found


def _check(
    opening: Opening, steps: int, seconds: float | None, missing: Mapping[str, float | None]
) -> Findings:
    with opening(1) as opened:
        envs = on_host(opened)
        try:
            problem = Problem.of(envs, missing=missing)
        except TropismError as error:
            return Findings([], [], [str(error)])
        leaves = (*problem.observations.leaves, *problem.actions.leaves)
        found = Findings(["Spaces", *(f"  {x.name}: {describe_leaf(x)}" for x in leaves)], [], [])
        if isinstance(envs, EnvList):
            envs.keep_reset_states = True
        trial = _Trial(problem, envs)
        try:
            trial.play(steps, np.inf if seconds is None else seconds)
        except TropismError as error:
            found.errors.append(_with_advice_on_missing(str(error)))
        _report_values(trial, found)
        _report_episodes(trial, found, compiled=isinstance(opened, CompiledEnvs))
        try:
            refuse_running_statistics(envs)
        except TropismError as error:
            found.errors.append(str(error))
    if not found.errors:
        _report_seeding(trial, opening, found)
        if envs.repeatable:
            with opening(2) as two:  # It warns if they cannot run side by side.
                apart = on_host(two).repeatable
            found.facts.append(f"Copies can run in one process: {'yes' if apart else 'no'}")
    found.facts.append(f"Algorithms that fit: {', '.join(_fitting(problem))}")
    return found


def _with_advice_on_missing(error: str) -> str:
    if re.search(r": observation\S* must be", error) and "missing=" not in error:
        return f'{error} If the value means "no reading", declare it with Network(missing=...).'
    return error


class _Trial:
    """Plays at random, and takes notes."""

    def __init__(self, problem: Problem, envs: HostEnvs) -> None:
        self.problem, self.envs = problem, envs
        # Its seed is none of the lanes', with which it would share a stream.
        self._policy = random_policy(Discrete(1), envs.action_space, seed=envs.size)
        self._actions: list[Any] = [None] * envs.size
        self._earned, self._ages = [0.0] * envs.size, [0] * envs.size
        self._kept: dict[tuple[int, str], tuple[HostArray, HostArray]] = {}
        self.seconds, self.rounds = 0.0, 0
        self.masked: set[str] = set()
        self.mask_source = ""
        self.ranges: dict[str, tuple[HostArray, HostArray]] = {}
        self.samples: dict[str, list[HostArray]] = {}
        self._fields: list[list[HostArray]] = [[] for _ in range(envs.size)]
        self.outside, self.reused, self.retyped = Counter[str](), set[str](), dict[str, str]()
        self.rewards: list[float] = []
        self.episodes: list[tuple[float, int, bool]] = []
        """Each one's return, length, and whether it terminated."""
        self.digests: list[bytes] = []
        """Of each thing that the first lane has shown."""
        self.episode: list[Any] = []
        """The first lane's actions since its last reset."""

    def play(self, steps: int, seconds: float, seed: int = 0) -> None:
        deadline = time.monotonic() + seconds
        self.envs.reset(seed, self)
        while len(self.rewards) < steps and (time.monotonic() < deadline or not self.rounds):
            self.seconds -= time.perf_counter()
            try:
                self.envs.restart(self)
                self.episode.append(copy.deepcopy(self._actions[0]))
                self.envs.step(self._actions, self)
            finally:
                self.seconds += time.perf_counter()
            self.rounds += 1

    def started(self, env_index: int, step: TimeStep) -> None:
        self._earned[env_index], self._ages[env_index] = 0.0, 0
        self.episode = self.episode if env_index else []
        self._see(env_index, step)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        self._ages[env_index] += 1
        self._see(env_index, step)

    def _see(self, env_index: int, step: TimeStep) -> None:
        began, observation, info = time.perf_counter(), step.observation, step.info
        try:
            done = step.check()
            reading = step.read(self.problem, self.masked, self._fields[env_index])
        except TropismError as error:
            raise locate_error(error, env_index, self._ages[env_index]) from None
        if reading.masked and not self.masked:
            places = {"the observation": (observation, None), "info": (None, info)}
            sources = [name for name, place in places.items() if find_mask(*place) is not None]
            self.mask_source = sources[0] if sources else "action_masks()"
        self.masked.update(reading.masked)
        self._fields[env_index] = [np.array(x) for x in reading.fields]
        if not step.terminated:  # That observation is never read, and may be anything.
            self._note_fields(env_index, observation)
        if not env_index:
            shown = b"".join(np.asarray(x).tobytes() for x in (*reading.fields, step.reward, done))
            self.digests.append(hashlib.sha256(shown).digest())
        if self._ages[env_index]:
            self.rewards.append(step.reward)
            self._earned[env_index] += step.reward
        if done:
            self.episodes.append((self._earned[env_index], self._ages[env_index], step.terminated))
        else:
            mask = find_mask(observation, info) if step.mask is None else step.mask
            self._actions[env_index] = self._policy(0, mask=mask)
        self.seconds -= time.perf_counter() - began

    def _note_fields(self, env_index: int, observation: Any) -> None:
        space = self.problem.observations
        for leaf, given in zip(space.leaves, space.split(observation), strict=True):
            value = np.array(given, np.float64).reshape(leaf.shape)
            if leaf.missing is not None:
                value = np.where(leaf.is_missing(value), np.nan, value)
            low, high = self.ranges.get(leaf.name, (value, value))
            self.ranges[leaf.name] = np.fmin(low, value), np.fmax(high, value)
            if box := space.boxes.get(leaf.name):
                self.outside[leaf.name] += bool(field_checks.outside(box, value).any())
                if leaf.size <= _MOST_SAMPLED:
                    self.samples.setdefault(leaf.name, []).append(value)
            if isinstance(given, np.ndarray):
                earlier, copied = self._kept.get((env_index, leaf.name), (given, given))
                if earlier.tobytes() != copied.tobytes():
                    self.reused.add(leaf.name)
                self._kept[env_index, leaf.name] = given, given.copy()
                if box and given.dtype != leaf.dtype:
                    self.retyped[leaf.name] = f"{given.dtype}, not {leaf.dtype}"


def _report_values(trial: _Trial, found: Findings) -> None:
    parts = ", ".join(sorted(trial.masked))
    found.facts.append(f"Masks: {parts}, from {trial.mask_source}" if parts else "Masks: none")
    found.facts.append(f"Seen in {len(trial.rewards):,} steps")
    ranges = dict(trial.ranges)
    if trial.rewards:
        ranges["reward"] = np.min(trial.rewards), np.max(trial.rewards)
    for name, (low, high) in ranges.items():
        notes = [f"from {format_numbers(low)} to {format_numbers(high)}"]
        if name in trial.retyped:
            notes.append(f"given as {trial.retyped[name]}, and converted")
        if name in trial.reused:
            notes.append("in a reused buffer, which Tropism copies")
        found.facts.append(f"  {name}: {'; '.join(notes)}")
    for leaf in trial.problem.observations.leaves:
        if leaf.name in ranges:
            found.warnings += _about_a_field(trial, leaf, complete=not found.errors)
    if trial.rewards and _blurred(*ranges["reward"]):
        found.warnings.append(f"reward {_BLURRED} Subtract a typical value in the environment.")


def _blurred(low: HostArray, high: HostArray) -> HostArray:
    return np.asarray((high > low) & (high - low < 1e-5 * np.abs(high)))


def _about_a_field(trial: _Trial, leaf: Leaf, *, complete: bool) -> Iterator[str]:
    name, (low, high) = leaf.name, trial.ranges[leaf.name]
    constant = np.asarray(low == high)
    if complete and constant.all():
        yield f"{name} never changed."
    if not (box := trial.problem.observations.boxes.get(name)):
        return
    if complete and 0 < constant.sum() < constant.size and leaf.image_axis is None:
        yield f"{named_elements(leaf, constant)} never changed."
    if trial.outside[name]:
        beyond = named_elements(
            leaf, field_checks.outside(box, low) | field_checks.outside(box, high)
        )
        yield f"{beyond} left the declared bounds {trial.outside[name]:,} times. That is accepted."
    for code, places in field_checks.codes(np.array(trial.samples.get(name, [0]))).items():
        field = name.partition(".")[2] or name
        yield (
            f"{named_elements(leaf, places)} was {code:.10g}, far from every other value. If that "
            f'means "no reading", use Network(missing={{{field!r}: {code:.10g}}}).'
        )
    if leaf.dtype == np.float32 and (blurred := _blurred(low, high)).any():
        yield f"{named_elements(leaf, blurred)} {_BLURRED} Declare and return it as float64."


def _report_episodes(trial: _Trial, found: Findings, *, compiled: bool) -> None:
    if trial.rewards and not compiled:
        speed = len(trial.rewards) / max(trial.seconds, 1e-9)
        found.facts.append(
            f"Speed: {speed:,.{0 if speed >= 100 else 2}f} steps/s, without learning"
        )
    if not trial.episodes:
        if not found.errors:
            found.warnings.append(
                "No episode ended. Training works without ends, but shows no return and keeps no "
                "best policy. A time limit, reported as truncated, gives both."
            )
        return
    returns, lengths, terminated = map(np.array, zip(*trial.episodes, strict=True))
    error = f" ± {returns.std(ddof=1) / len(returns) ** 0.5:.2g}" if len(returns) > 1 else ""
    found.facts += [
        f"Episodes: {terminated.sum()} terminated and {(~terminated).sum()} truncated, after "
        f"{lengths.min()} to {lengths.max()} steps",
        f"Return of the random policy: {returns.mean():.6g}{error}",
    ]
    if len(returns) > 1 and returns.min() == returns.max():
        found.warnings.append(
            "Every episode had the same return, so random play gives nothing to learn from. "
            "Reward progress, or start some episodes near the goal."
        )


def _repeats(trial: _Trial, envs: HostEnvs, seed: int = 0) -> bool:
    """Whether the same actions from this seed show what the start of the trial showed."""
    again = _Trial(trial.problem, envs)
    again.play(len(trial.rewards) // 4 + 1, np.inf, seed)
    return again.digests == trial.digests[: len(again.digests)]


def _resumes(trial: _Trial, origin: rng_state.ResetState, envs: HostEnvs) -> bool:
    """Whether the last episode can be played again from its origin."""
    if not isinstance(envs, EnvList):
        return False
    again, expected = _Trial(trial.problem, envs), trial.digests[-len(trial.episode) - 1 :]
    envs.reset_to(0, origin, again)
    for action, digest in zip(trial.episode, expected, strict=False):
        if again.digests[-1] != digest:
            break
        envs.step_env(0, action, again)
    return again.digests == expected


def _has_a_fixed_generator(envs: HostEnvs, problem: Problem) -> bool:
    """Whether a generator of the environment is in the same state after resets with two seeds."""
    states = []
    for seed in (0, _OTHER_SEED):
        envs.reset(seed, _Trial(problem, envs))
        states += [rng_state.as_json(rng_state.generator_states(x)) for x in single_envs(envs)[:1]]
    return bool(states) and any(states[1].get(name) == x for name, x in states[0].items())


def _report_seeding(trial: _Trial, opening: Opening, found: Findings) -> None:
    """Play again as a second run would, and as `resume` would, in new copies if there are any."""
    with opening(1) as opened:
        repeats = _repeats(trial, on_host(opened))
    with opening(1) as opened:
        origin = trial.envs.reset_states[0] if isinstance(trial.envs, EnvList) else {}
        resumes = _resumes(trial, rng_state.as_json(origin), on_host(opened))
    with opening(1) as opened:
        envs = on_host(opened)
        varies = not _repeats(trial, envs, _OTHER_SEED)
        # An environment without any randomness also shows the same under every seed.
        ignores = not varies and (
            not _repeats(trial, envs) or _has_a_fixed_generator(envs, trial.problem)
        )
    answers = {
        "The same seed gives the same episodes": repeats and not ignores,
        "Another seed gives other episodes": varies,
        "A run would resume exactly": resumes,
    }
    found.facts += [f"{question}: {'yes' if yes else 'no'}" for question, yes in answers.items()]
    remedy = "Call super().reset(seed=seed), draw every random number from self.np_random"
    if ignores:
        found.warnings.append(
            "The environment ignores its seed: each new copy plays the same episodes, so copies "
            f"and runs do not differ as they should. {remedy}, and use no seed of its own."
        )
    elif not repeats:
        found.warnings.append(
            "Seeding does not reproduce: the environment ignores its seed, or keeps state from "
            f"earlier episodes. {remedy}, and let reset clear all state."
        )
    elif not resumes:
        found.facts.append(
            "  That needs single environments with no state that outlives an episode."
        )


def _fitting(problem: Problem) -> list[str]:
    names = []
    for kind in CATALOG.values():
        ways = [({}, kind.__name__), ({"bins": 3}, f"{kind.__name__} with bins")]
        for settings, label in ways[: 1 + hasattr(kind, "bins")]:
            try:
                kind().replace(**settings).resolve(problem)
            except TropismError:
                continue
            names.append(label)
            break
    return names
