"""`check`: tries an environment with random actions, and says what training would meet."""

import copy
import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tropism.algorithms import CATALOG
from tropism.core.counts import read_count, read_number
from tropism.core.errors import TropismError
from tropism.core.leaves import Box, HostArray
from tropism.core.masks import find_mask
from tropism.core.reading import located, read_flag, read_observation, read_reward
from tropism.core.spaces import ActionSpace, Problem, Space
from tropism.envs import origins
from tropism.envs.host import EnvList, HostEnvs
from tropism.envs.opening import Compiled, on_host, open_envs
from tropism.policy.baseline import random_policy
from tropism.reports.anatomy import kind_of, numbers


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
) -> Findings:
    """Play random legal actions for `steps`, or for `max_seconds` if that is less, and report.

    `env` and `env_kwargs` are as for `train`. Some of the steps are then played again, to see
    whether they repeat. An exception in the environment passes through.
    """
    steps, seconds = read_count("steps", steps), read_number("max_seconds", max_seconds, 0)
    with open_envs(env, None, 1, env_kwargs) as opened:
        envs = on_host(opened)
        try:
            problem = Problem(Space(envs.observation_space), ActionSpace(envs.action_space), 1)
        except TropismError as error:
            return Findings([], [], [str(error)])
        leaves = (*problem.observations.leaves, *problem.actions.leaves)
        found = Findings(["Spaces", *(f"  {x.name}: {kind_of(x)}" for x in leaves)], [], [])
        trial = _Trial(problem, envs)
        try:
            trial.play(steps, np.inf if seconds is None else seconds)
        except TropismError as error:
            found.errors.append(str(error))
        origin = origins.as_json(envs.origins[0]) if isinstance(envs, EnvList) else {}
        _report_values(trial, found)
        _report_episodes(trial, found, compiled=isinstance(opened, Compiled))
        if not found.errors:
            # As a second run would, and as `resume` would, in a new one where that can be made.
            with open_envs(env, None, 1, env_kwargs) as second:
                repeats = _repeats(trial, on_host(second))
            with open_envs(env, None, 1, env_kwargs) as third:
                _report_repeats(repeats, _resumes(trial, origin, on_host(third)), found)
    found.facts.append(f"Algorithms that fit: {', '.join(_fitting(problem))}")
    return found


class _Trial:
    """Plays at random, and takes notes."""

    def __init__(self, problem: Problem, envs: HostEnvs) -> None:
        self.problem, self.envs = problem, envs
        # Its seed is none of the lanes', with which it would share a stream.
        self._policy = random_policy(envs.observation_space, envs.action_space, seed=envs.size)
        self._actions: list[Any] = [None] * envs.size
        self._earned, self._ages = [0.0] * envs.size, [0] * envs.size
        self._kept: dict[tuple[int, str], tuple[HostArray, HostArray]] = {}
        self.seconds, self.rounds = 0.0, 0
        self.masked: set[str] = set()
        self.mask_source = ""
        self.ranges: dict[str, tuple[HostArray, HostArray]] = {}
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

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        self._earned[lane], self._ages[lane] = 0.0, 0
        self.episode = self.episode if lane else []
        self._see(lane, observation, info, mask, None)

    def stepped(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
    ) -> None:
        self._ages[lane] += 1
        self._see(lane, observation, info, mask, (reward, terminated, truncated))

    def _see(self, lane: int, observation: Any, info: Any, mask: Any, outcome: Any) -> None:
        began, reward, terminated, done = time.perf_counter(), 0.0, False, False
        try:
            if outcome:
                reward, terminated = read_reward(outcome[0]), read_flag("terminated", outcome[1])
                done = read_flag("truncated", outcome[2]) or terminated
            required = None if done else self.masked
            reading = read_observation(self.problem, observation, info, mask, required)
        except TropismError as error:
            raise located(error, lane, self._ages[lane]) from None
        if reading.masked and not self.masked:
            places = {"the observation": (observation, None), "info": (None, info)}
            sources = [name for name, place in places.items() if find_mask(*place) is not None]
            self.mask_source = sources[0] if sources else "action_masks()"
        self.masked.update(reading.masked)
        self._note_fields(lane, observation)
        if not lane:
            shown = b"".join(np.asarray(x).tobytes() for x in (*reading.fields, reward, done))
            self.digests.append(hashlib.sha256(shown).digest())
        if outcome:
            self.rewards.append(reward)
            self._earned[lane] += reward
        if done:
            self.episodes.append((self._earned[lane], self._ages[lane], terminated))
        else:
            self._actions[lane] = self._policy(observation, info, mask=mask)
        self.seconds -= time.perf_counter() - began

    def _note_fields(self, lane: int, observation: Any) -> None:
        space = self.problem.observations
        for leaf, given in zip(space.leaves, space.split(observation), strict=True):
            value = np.array(given, np.float64).reshape(leaf.shape)
            low, high = self.ranges.get(leaf.name, (value, value))
            self.ranges[leaf.name] = np.minimum(low, value), np.maximum(high, value)
            if isinstance(leaf, Box):
                cast = value.astype(leaf.dtype) if not leaf.whole else value
                self.outside[leaf.name] += bool(
                    ((cast < leaf.space.low) | (cast > leaf.space.high)).any()
                )
            if isinstance(given, np.ndarray):
                earlier, copied = self._kept.get((lane, leaf.name), (given, given))
                if not np.array_equal(earlier, copied):
                    self.reused.add(leaf.name)
                self._kept[lane, leaf.name] = given, given.copy()
                if isinstance(leaf, Box) and given.dtype != leaf.dtype:
                    self.retyped[leaf.name] = f"{given.dtype}, not {leaf.dtype}"


def _report_values(trial: _Trial, found: Findings) -> None:
    parts = ", ".join(sorted(trial.masked))
    found.facts.append(f"Masks: {parts}, from {trial.mask_source}" if parts else "Masks: none")
    found.facts.append(f"Seen in {len(trial.rewards):,} steps")
    ranges = dict(trial.ranges)
    if trial.rewards:
        ranges["reward"] = np.min(trial.rewards), np.max(trial.rewards)
    for name, (low, high) in ranges.items():
        notes = [f"from {numbers(low)} to {numbers(high)}"]
        notes += [f"given as {trial.retyped.get(name)}, and converted"] * (name in trial.retyped)
        notes += ["in a reused buffer, which Tropism copies"] * (name in trial.reused)
        found.facts.append(f"  {name}: {'; '.join(notes)}")
        spread = np.asarray(high - low, np.float64)
        if trial.outside[name]:
            found.warnings.append(
                f"{name} left its declared bounds {trial.outside[name]:,} times. That is accepted."
            )
        if name != "reward" and not spread.any() and not found.errors:
            found.warnings.append(f"{name} never changed.")
        if ((spread > 0) & (spread < 1e-5 * np.abs(high))).any():
            found.warnings.append(
                f"{name} varies by less than a hundred-thousandth of its size, which 32-bit floats "
                "hardly resolve. Subtract a typical value in the environment."
            )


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


def _repeats(trial: _Trial, envs: HostEnvs) -> bool:
    again = _Trial(trial.problem, envs)
    again.play(len(trial.rewards) // 4 + 1, np.inf)
    return again.digests == trial.digests[: len(again.digests)]


def _resumes(trial: _Trial, origin: origins.Origin, envs: HostEnvs) -> bool:
    """Whether the last episode can be played again from its origin."""
    if not isinstance(envs, EnvList):
        return False
    again, expected = _Trial(trial.problem, envs), trial.digests[-len(trial.episode) - 1 :]
    envs.start_again(0, origin, again)
    for action, digest in zip(trial.episode, expected, strict=False):
        if again.digests[-1] != digest:
            break
        envs.step_lane(0, action, again)
    return again.digests == expected


def _report_repeats(repeats: bool, resumes: bool, found: Findings) -> None:
    found.facts.append(f"The same seed gives the same episodes: {'yes' if repeats else 'no'}")
    found.facts.append(f"A run would resume exactly: {'yes' if resumes else 'no'}")
    if not repeats:
        found.warnings.append(
            "Seeding does not reproduce. Call super().reset(seed=seed), draw every random number "
            "from self.np_random, and let reset clear all state."
        )
    elif not resumes:
        found.facts.append(
            "  That needs single environments with no state that outlives an episode, such as "
            "the statistics of a normalising wrapper. Tropism normalises by itself."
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
