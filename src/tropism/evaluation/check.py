"""`check`: run an environment with random actions, and report problems that affect training."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tropism.algorithms import CATALOG
from tropism.core.types import HostArray
from tropism.envs import metadata, rng_state
from tropism.envs.factory import CompiledEnvs, as_host_envs, open_envs
from tropism.envs.host import HostEnvs, refuse_running_statistics, single_envs
from tropism.envs.vector.replayable import Replayable
from tropism.evaluation import field_checks, set_advice
from tropism.evaluation.check_team import check_team
from tropism.evaluation.history import MIN_STEPS, history_gain
from tropism.evaluation.model_summary import describe_spaces
from tropism.evaluation.random_rollout import RandomRollout
from tropism.nn.field_warnings import format_elements
from tropism.nn.network import Network
from tropism.spaces.leaf import Leaf, format_numbers
from tropism.spaces.problem import Problem
from tropism.spaces.teams import AgentSpaces
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.html import html_table
from tropism.utils.parsing import read_count, read_number

EnvOpener = Callable[[int], AbstractContextManager[HostEnvs | CompiledEnvs]]
"""Opens a new environment, with this many copies if it can be copied."""

_OTHER_SEED = 10**6
_IMPRECISE = (
    "varies by less than a hundred-thousandth of its size, which 32-bit floats hardly resolve."
)


@dataclasses.dataclass(repr=False)
class Findings:
    """The result of `check`. Printing it gives the report."""

    facts: list[str]
    warnings: list[str]
    """Problems that may slow learning, or are probably unintended."""
    errors: list[str]
    """Problems that would stop training."""

    def __repr__(self) -> str:
        issues = [f"Warning: {x}" for x in self.warnings] + [f"Error: {x}" for x in self.errors]
        return "\n".join([*self.facts, "", *(issues or ["No problem was found."])])

    def _repr_html_(self) -> str:
        kinds = {"Facts": self.facts, "Warnings": self.warnings, "Errors": self.errors}
        rows = [(kind, "\n".join(texts)) for kind, texts in kinds.items() if texts]
        notes = [] if self.warnings or self.errors else ["No problem was found."]
        return html_table((), rows, notes)


def check(
    env: Any,
    *,
    steps: int = 5000,
    max_seconds: float | None = 30.0,
    env_kwargs: Mapping[str, Any] | None = None,
    missing: Mapping[str, float | None] | None = None,
    ignore: tuple[str, ...] = (),
    network: Network | None = None,
) -> Findings:
    """Take random legal actions for `steps`, or for `max_seconds` if that is less, and report.

    `env` and `env_kwargs` are as for `train`, and `missing` and `ignore` as for `Network`. A
    `network` declares any sets, pointers and pairs, as for training. Some of the steps are then
    repeated, to test reproducibility. The environment's exceptions pass through. With several
    agents, it says how they would be trained, and checks one agent of each group.
    """
    steps, seconds = read_count("steps", steps), read_number("max_seconds", max_seconds, 0)
    opener = functools.partial(open_envs, env, None, kwargs=env_kwargs)
    given = {"missing": missing, "ignore": ignore}
    network = (network or Network()).replace(**{name: x for name, x in given.items() if x})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TropismWarning)
        try:
            findings = _check(opener, steps, seconds, network)
        except _SeveralAgents:
            try:
                findings = Findings(*check_team(env, env_kwargs, steps, seconds, network, _check))
            except TropismError as error:
                findings = Findings([], [], [_with_advice_on_missing(str(error))])
    for x in caught:
        if x.category is TropismWarning:
            findings.warnings.append(str(x.message))
        else:
            warnings.showwarning(x.message, x.category, x.filename, x.lineno)
    findings.warnings = [redact(text, env_kwargs) for text in dict.fromkeys(findings.warnings)]
    findings.errors = [redact(text, env_kwargs) for text in findings.errors]
    return findings


class _SeveralAgents(Exception):
    """Leaves the check of a single agent, which closes its environment."""


def _check(opener: EnvOpener, steps: int, seconds: float | None, network: Network) -> Findings:
    with opener(1) as opened:
        envs = as_host_envs(opened)
        if isinstance(envs.observation_space, AgentSpaces):
            raise _SeveralAgents
        try:
            problem = network.read(Problem.of(envs, ignore=network.ignore))
            problem.observations.warn_of_unreadable()
        except TropismError as error:
            return Findings([], [], [str(error)])
        findings = Findings(["Spaces", *describe_spaces(problem)], set_advice.advice(problem), [])
        if isinstance(envs, Replayable):
            envs.keep_reset_states = True
        rollout = RandomRollout(problem, envs)
        try:
            rollout.run(steps, np.inf if seconds is None else seconds)
        except TropismError as error:
            findings.errors.append(_with_advice_on_missing(str(error)))
        except Exception as error:
            if not (refusal := set_advice.undeclared_pointer(rollout, error)):
                _suggest_a_mask(rollout, error)
                raise
            findings.errors.append(refusal)
        first = next(iter(single_envs(envs)), None)
        _report_values(rollout, findings, metadata.declared(first, metadata.UNITS) or {})
        _report_episodes(rollout, findings, compiled=isinstance(opened, CompiledEnvs))
        try:
            refuse_running_statistics(envs)
        except TropismError as error:
            findings.errors.append(str(error))
    if not findings.errors:
        _report_memory(rollout, findings)
        _report_seeding(rollout, opener, findings)
        if envs.repeatable:
            with opener(2) as two:  # Opening warns if the copies share state.
                answer = "yes" if as_host_envs(two).repeatable else "no"
            findings.facts.append(f"Copies can run in one process: {answer}")
    findings.facts.append(f"Algorithms that fit: {', '.join(_compatible_algorithms(problem))}")
    return findings


def _suggest_a_mask(rollout: RandomRollout, error: Exception) -> None:
    """Add a note to an exception of an environment that has discrete actions and no mask."""
    if rollout.episode_actions and rollout.problem.actions.mask_size and not rollout.masked:
        error.add_note(
            "The environment has no action mask, so check took any action of its space. If it "
            "refuses some of them, give the legal ones from a method action_masks(), or as "
            'info["action_mask"].'
        )


def _with_advice_on_missing(error: str) -> str:
    if re.search(r": observation\S* must be", error) and "missing=" not in error:
        return f'{error} If the value means "no reading", declare it with Network(missing=...).'
    return error


def _report_values(rollout: RandomRollout, findings: Findings, units: Mapping[str, str]) -> None:
    parts = ", ".join(sorted(rollout.masked))
    findings.facts.append(f"Masks: {parts}, from {rollout.mask_source}" if parts else "Masks: none")
    findings.facts.append(f"Seen in {len(rollout.rewards):,} steps")
    ranges = dict(rollout.ranges)
    if rollout.rewards:
        ranges["reward"] = np.min(rollout.rewards), np.max(rollout.rewards)
    for name, (low, high) in ranges.items():
        notes = [f"from {format_numbers(low)} to {format_numbers(high)}"]
        notes += [f"in {units[name]}"] if name in units else []
        if name in rollout.wrong_dtypes:
            notes.append(f"given as {rollout.wrong_dtypes[name]}, and converted")
        if name in rollout.reused:
            notes.append("in a reused buffer, which Tropism copies")
        findings.facts.append(f"  {name}: {'; '.join(notes)}")
    for name, (least, most) in rollout.sizes.items():
        findings.facts.append(f"  {name}: from {least:,} to {most:,} items")
    for leaf in rollout.problem.observations.all_leaves:
        if leaf.name in ranges:
            findings.warnings += _field_warnings(rollout, leaf, complete=not findings.errors)
    if rollout.rewards and _lacks_precision(*ranges["reward"]):
        findings.warnings += [f"reward {_IMPRECISE} Subtract a typical value in the environment."]


def _lacks_precision(low: HostArray, high: HostArray) -> HostArray:
    return np.asarray((high > low) & (high - low < 1e-5 * np.abs(high)))


def _field_warnings(rollout: RandomRollout, leaf: Leaf, *, complete: bool) -> Iterator[str]:
    name, (low, high) = leaf.name, rollout.ranges[leaf.name]
    constant = np.asarray(low == high)
    if complete and constant.all():
        yield f"{name} never changed."
    if not (box := rollout.boxes.get(name)):
        return
    if complete and 0 < constant.sum() < constant.size and leaf.image_axis is None:
        yield f"{format_elements(leaf, constant)} never changed."
    if rollout.out_of_bounds[name]:
        beyond = field_checks.out_of_bounds(box, low) | field_checks.out_of_bounds(box, high)
        names, count = format_elements(leaf, beyond), rollout.out_of_bounds[name]
        yield f"{names} left the declared bounds {count:,} times. That is accepted."
    samples = np.array(rollout.samples.get(name, [0]))
    for code, places in field_checks.missing_codes(samples).items():
        field = name.partition(".")[2] or name
        yield (
            f"{format_elements(leaf, places)} was {code:.10g}, far from every other value. If that "
            f'means "no reading", use Network(missing={{{field!r}: {code:.10g}}}).'
        )
    if leaf.dtype == np.float32 and (imprecise := _lacks_precision(low, high)).any():
        yield f"{format_elements(leaf, imprecise)} {_IMPRECISE} Declare and return it as float64."


def _report_episodes(rollout: RandomRollout, findings: Findings, *, compiled: bool) -> None:
    if rollout.rewards and not compiled:
        speed = len(rollout.rewards) / max(rollout.seconds, 1e-9)
        digits = 0 if speed >= 100 else 2
        findings.facts.append(f"Speed: {speed:,.{digits}f} steps/s, without learning")
    if not rollout.episodes:
        if not findings.errors:
            findings.warnings.append(
                "No episode ended. Training works without ends, but shows no return and keeps no "
                "best policy. A time limit, reported as truncated, gives both."
            )
        return
    returns, lengths, terminated = map(np.array, zip(*rollout.episodes, strict=True))
    error = f" ± {returns.std(ddof=1) / len(returns) ** 0.5:.2g}" if len(returns) > 1 else ""
    findings.facts += [
        f"Episodes: {terminated.sum()} terminated and {(~terminated).sum()} truncated, after "
        f"{lengths.min()} to {lengths.max()} steps",
        f"Return of the random policy: {returns.mean():.6g}{error}",
    ]
    if len(returns) > 1 and returns.min() == returns.max():
        findings.warnings.append(
            "Every episode had the same return, so random play gives nothing to learn from. "
            "Train with explore=True, reward progress, or start some episodes near the goal."
        )


def _report_memory(rollout: RandomRollout, findings: Findings) -> None:
    if (gain := history_gain(rollout.problem, rollout.steps)) is None:
        needs = f"{MIN_STEPS:,} steps, outcomes that vary, and a small observation"
        findings.facts.append(f"Hidden state: not tested, which needs {needs}")
        return
    evidence = (
        f"observation and action explain {gain.without:.0%} of the variance of the "
        f"{gain.outcome}, and with earlier steps {gain.with_history:.0%}"
    )
    if gain.matters:
        findings.warnings.append(
            f"The observation hides state that matters: {evidence}. A policy with memory would "
            "probably do better. Use Network(recurrent='lstm'), or observe that state."
        )
    else:
        findings.facts.append(f"Hidden state: no sign of it ({evidence})")


def _reproduces(rollout: RandomRollout, envs: HostEnvs, seed: int = 0) -> bool:
    """Return whether the same actions from this seed reproduce the start of the rollout."""
    repeat = RandomRollout(rollout.problem, envs)
    repeat.run(len(rollout.rewards) // 4 + 1, np.inf, seed)
    return repeat.digests == rollout.digests[: len(repeat.digests)]


def _can_resume(rollout: RandomRollout, reset_state: rng_state.ResetState, envs: HostEnvs) -> bool:
    """Return whether the last episode can be replayed from its reset state."""
    if not isinstance(envs, Replayable):
        return False
    repeat = RandomRollout(rollout.problem, envs)
    expected = rollout.digests[-len(rollout.episode_actions) - 1 :]
    envs.reset_to(0, reset_state, repeat)
    for action, digest in zip(rollout.episode_actions, expected, strict=False):
        if repeat.digests[-1] != digest:
            break
        envs.step_env(0, action, repeat)
    return repeat.digests == expected


def _has_a_fixed_generator(envs: HostEnvs, problem: Problem) -> bool:
    """Return whether any of the environment's generators ignores the seed of a reset."""
    states = []
    for seed in (0, _OTHER_SEED):
        envs.reset(seed, RandomRollout(problem, envs))
        states += [rng_state.as_json(rng_state.generator_states(x)) for x in single_envs(envs)[:1]]
    return bool(states) and any(states[1].get(name) == x for name, x in states[0].items())


def _report_seeding(rollout: RandomRollout, opener: EnvOpener, findings: Findings) -> None:
    """Repeat the rollout as a second run and as `resume` would, in new copies where possible."""
    with opener(1) as opened:
        repeats = _reproduces(rollout, as_host_envs(opened))
    with opener(1) as opened:
        reset_state = rollout.envs.reset_states[0] if isinstance(rollout.envs, Replayable) else {}
        resumes = _can_resume(rollout, rng_state.as_json(reset_state), as_host_envs(opened))
    with opener(1) as opened:
        envs = as_host_envs(opened)
        varies = not _reproduces(rollout, envs, _OTHER_SEED)
        # An environment without any randomness also gives the same episodes for every seed.
        ignores = not varies and (
            not _reproduces(rollout, envs) or _has_a_fixed_generator(envs, rollout.problem)
        )
    answers = {
        "The same seed gives the same episodes": repeats and not ignores,
        "Another seed gives other episodes": varies,
        "A run would resume exactly": resumes,
    }
    findings.facts += [f"{question}: {'yes' if yes else 'no'}" for question, yes in answers.items()]
    remedy = "Call super().reset(seed=seed), draw every random number from self.np_random"
    if ignores:
        findings.warnings.append(
            "The environment ignores its seed: each new copy gives the same episodes, so copies "
            f"and runs do not differ as they should. {remedy}, and use no seed of its own."
        )
    elif not repeats:
        findings.warnings.append(
            "Seeding does not reproduce: the environment ignores its seed, or keeps state from "
            f"earlier episodes. {remedy}, and let reset clear all state."
        )
    elif not resumes:
        note = "  That needs single environments with no state that outlives an episode."
        findings.facts.append(note)


def _compatible_algorithms(problem: Problem) -> list[str]:
    names = []
    for kind in CATALOG.values():
        variants: dict[str, dict[str, int]] = {kind.__name__: {}}
        if hasattr(kind, "bins"):
            variants[f"{kind.__name__} with bins"] = {"bins": 3}
        for label, settings in variants.items():
            try:
                kind().replace(**settings).resolve(problem)
            except TropismError:
                continue
            names.append(label)
            break
    return names
