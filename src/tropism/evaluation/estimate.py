"""`estimate`: a policy's return from recorded episodes alone."""

import dataclasses
import inspect
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.core.types import HostArray
from tropism.data.episodes import as_lists, describe_step, read_episodes
from tropism.evaluation.runner import Controller, as_policy
from tropism.metrics.significance import CONFIDENCE
from tropism.policy.policy import Policy, problem_of
from tropism.spaces import paths
from tropism.spaces.leaf import Leaf
from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY
from tropism.storage.datasets import open_episodes
from tropism.utils.errors import TropismError
from tropism.utils.html import html_table
from tropism.utils.limits import require_at_most
from tropism.utils.parsing import read_count

_FEWEST_EPISODES, _MOST_STEPS, _MOST_FEATURES = 10, 200_000, 600
_WIDTHS = (0.5, 1.0, 2.0)
"""The widths of the kernels, relative to the spread of the data."""
_RIVAL_ERROR, _RIVAL_NOISE = 1.25, 3.0
"""A kernel counts within these factors of the lowest held-out error and standard error."""
_LEAST_COVERAGE, _LEAST_AT_ANY_STEP = 0.9, 0.5
_MOST_DEPARTURES = 0.05
"""The share of a fixed controller's episodes in which the policy may differ from it."""
_MEMORY_FEATURES = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """The result of `estimate`: a mean return, with its 95% interval from `low` to `high`."""

    mean: float
    low: float
    high: float
    logged: float
    """The mean return of the log's own whole episodes."""
    coverage: float
    """The share of the policy's steps whose action the log has tried in similar states."""
    horizon: int
    """The most steps of an episode that are counted."""

    def __repr__(self) -> str:
        return (
            f"Estimated return {self.mean:.6g} ({CONFIDENCE:.0%} interval {self.low:.6g} to "
            f"{self.high:.6g}) within {self.horizon:,} steps. The log's own is {self.logged:.6g}, "
            f"and it covers {self.coverage:.0%} of the policy's steps."
        )

    def _repr_html_(self) -> str:
        rows = {
            "Estimated return": self.mean,
            f"{CONFIDENCE:.0%} interval": f"{self.low:.6g} to {self.high:.6g}",
            "Steps counted in an episode": f"{self.horizon:,}",
            "The log's own return": self.logged,
            "The policy's steps that the log covers": f"{self.coverage:.0%}",
        }
        return html_table((), rows.items())


def estimate(
    actor: Agent | Controller, episodes: Any, *, max_steps: int | None = None, env: Any = None
) -> Estimate:
    """Estimate a policy's mean return from the episodes of another controller.

    It raises an error if they do not cover what the policy would do. It assumes that the
    observation holds all that the logged controller acted on, and all that decides what follows.

    Args:
        actor: An agent, a policy or any function, as for `evaluate`.
        episodes: As for `imitate`, with rewards. There must be at least 10.
        max_steps: The time limit of an episode. By default, the length of the longest one.
        env: For a function: any object with its `observation_space` and `action_space`.
    """
    from scipy.special import stdtrit

    from tropism.evaluation import coverage, fitted_q

    policy = as_policy(actor, "actor")
    if not (isinstance(policy, Policy) or hasattr(env, "observation_space")):
        raise TropismError("A function has no spaces. Give env, or any object that has them.")
    own = problem_of(policy) if isinstance(policy, Policy) else Problem.of(env)
    problem = dataclasses.replace(own.with_max_change(None), costs=())
    if problem.observations.sets:
        raise TropismError("estimate cannot tell how alike two sets are. Evaluate in a simulator.")
    logs = list(as_lists(problem, open_episodes(episodes), needs_mask=True))
    lengths, offsets = np.array([(len(x["actions"]), x.get("first_step", 0)) for x in logs]).T
    require_at_most("Steps in the log", lengths.sum(), _MOST_STEPS, "Give fewer episodes.")
    if (count := int((offsets == 0).sum())) < _FEWEST_EPISODES:
        raise TropismError(
            f"An interval needs {_FEWEST_EPISODES} episodes, and there are {count}. Divide a long "
            "log by a column such as the day, as episode= of read_log."
        )
    data = read_episodes(problem, logs, scaled=True, masked=()).steps
    limit = own.actions.rate_limit
    before = limit.states_before(data.action, data.first) if limit else data.action[:, :0]
    chosen, memory = map(np.array, zip(*_choices(policy, problem, logs, before), strict=True))

    longest = int((lengths + offsets).max())
    horizon = longest if max_steps is None else read_count("max_steps", max_steps)
    at_limit = np.repeat(lengths + offsets == longest, lengths) & data.done
    has_limit = at_limit.sum() > 1 or data.truncated[at_limit].any()
    leaves = [x for x in problem.observations.given if not paths.covers(MASK_KEY, x.name)]
    states = [_encode(x, x.as_floats(data.observation[x.name])) for x in leaves]
    states += [_standardize(before), _principal_components(memory)]
    states.append(np.zeros((len(memory), 1)))  # All the others may be constant, and so dropped.
    parts = zip(problem.actions.leaves, problem.actions.slices, strict=True)
    both = np.vstack([data.action, chosen])
    actions = np.hstack([_encode(leaf, both[:, part]) for leaf, part in parts])
    taken_features, chosen_features = np.split(actions, 2)
    steps = fitted_q.LoggedSteps(
        states=np.hstack(states),
        taken=taken_features,
        chosen=chosen_features,
        rewards=data.reward.astype(float),
        episode=np.cumsum(data.first) - 1,
        starts=data.first & np.repeat(offsets == 0, lengths),
        continues=~data.done,
        ends=data.terminated & ~(at_limit & has_limit),
    )
    size = steps.states.shape[1] + actions.shape[1]
    require_at_most(
        "Numbers and options in a step", size, _MOST_FEATURES, "Evaluate in a simulator."
    )
    following = np.where(data.done[:, None], steps.states, np.roll(steps.states, -1, 0))
    targets = np.hstack([_standardize(steps.rewards[:, None]), following / max(size, 1) ** 0.5])
    with np.errstate(over="ignore", invalid="ignore"):  # A fit that diverges is refused below.
        fits = [fitted_q.fit(steps, horizon, width, targets) for width in _WIDTHS]
    fits = [x for x in fits if x.residual <= _RIVAL_ERROR * min(x.residual for x in fits) + 1e-3]
    best = min(fits, key=lambda x: x.error)
    fits = [x for x in fits if x is best or x.error <= _RIVAL_NOISE * best.error]

    def example(t: int) -> str:
        number = steps.episode[t]
        place = describe_step(logs[number], number, t - lengths[:number].sum())
        action = reprlib.repr(problem.actions.write(chosen[t : t + 1], True)[0])
        return f"For example, in {place} it would take {action}."

    visits = np.nan_to_num(best.visits, posinf=0, neginf=0)
    tolerance = coverage.SHARE_OF_RANGE * (np.ptp(both, axis=0) + 1e-6) * problem.actions.continuous
    departs = np.any(abs(chosen - data.action) > tolerance, 1)
    departures = np.mean(np.bincount(steps.episode, departs) > 0)
    if departures > _MOST_DEPARTURES and coverage.is_fixed(steps.states, data.action, tolerance):
        raise TropismError(
            "The log does not cover what the policy would do: its controller always acts alike in "
            f"a given state, and the policy differs from it in {departures:.0%} of the episodes. "
            f"{example(int(departs.argmax()))} Log a controller that varies its actions."
        )
    covered = coverage.measure(steps.states, data.action, chosen, tolerance, visits, horizon)
    if covered.share < _LEAST_COVERAGE or covered.lowest < _LEAST_AT_ANY_STEP:
        raise TropismError(
            f"The log does not cover what the policy would do: for {1 - covered.share:.0%} of the "
            f"policy's steps, and {1 - covered.lowest:.0%} at one point of the episode, no such "
            f"action was tried in a similar state. {example(covered.example)} Log a controller "
            "that varies its actions, or that is nearer to this policy."
        )
    if max_steps is None and not has_limit and visits[-1].sum() > 0.1:
        raise TropismError(
            f"The policy's episodes may outlast the longest one in the log, of {longest:,} steps. "
            "Give the time limit as max_steps."
        )
    values = [x.value for x in fits]
    error = max(x.error for x in fits) * np.sqrt(count / (count - 1))
    radius = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error)
    reach = horizon * (np.ptp(steps.rewards) + abs(steps.rewards).max())
    if not radius + np.abs(values).max() <= 2 * reach:
        raise TropismError(
            "The log does not cover where the policy would go: its values diverge. Log a "
            "controller that is nearer to this policy."
        )
    whole = (offsets == 0) & np.append(offsets[1:] == 0, True)
    returns = np.bincount(steps.episode, steps.rewards)[whole]
    logged = float(returns.mean()) if whole.any() else np.nan
    # An episode that leaves the log behind may end like the best or the worst of those in it.
    span = np.ptp(np.quantile(np.append(returns, values), [0.01, 0.99]))
    radius += best.bias + float(min(covered.missed_steps, 1) * span)
    low, high = min(values) - radius, max(values) + radius
    return Estimate(float(np.mean(values)), low, high, logged, float(covered.share), horizon)


def _choices(
    policy: Controller, problem: Problem, logs: Sequence[dict[str, Any]], before: HostArray
) -> Iterator[tuple[HostArray, HostArray]]:
    """Yield the policy's action at each logged step, and its memory of the steps before."""
    policy = policy.copy() if isinstance(policy, Policy) else policy
    takes_info, previous = "info" in inspect.signature(policy).parameters, iter(before)
    memory: HostArray = np.zeros(0)
    for number, log in enumerate(logs):
        if hasattr(policy, "reset"):
            policy.reset()
        for t, observation in enumerate(log["observations"][:-1]):
            info = dict(log["infos"][t] or {}) if "infos" in log else {}
            info |= {MASK_KEY: log["masks"][t]} if "masks" in log else {}
            if isinstance(policy, Policy):  # A rate limit starts from the logged action.
                memory = policy.carry[: len(policy.carry) - before.shape[1]]
                policy.carry = np.concatenate([memory, next(previous)])
            try:
                action = policy(observation, info=info) if takes_info else policy(observation)
                yield problem.actions.to_vector(action, True), memory
            except TropismError as error:
                raise TropismError(f"In {describe_step(log, number, t)}: {error}") from None


def _encode(leaf: Leaf, values: HostArray) -> HostArray:
    """Return a column for each number, for each option that occurs, and for missing values."""
    values = values.reshape(len(values), -1).astype(float)
    require_at_most(f"Numbers in {leaf.name}", values.shape[1], _MOST_FEATURES, "Use a simulator.")
    absent = np.isnan(values)
    numbers = _standardize(np.where(absent, np.ma.masked_invalid(values).mean(0).filled(0), values))
    if not leaf.mask_size:
        return np.hstack([numbers, absent[:, absent.any(0)]])
    options = np.hstack([x[:, None] == np.unique(x) for x in values.T])
    # Many options are often a count, of which neighbouring values are alike.
    return np.hstack([options, numbers]) if leaf.mask_size > 4 * leaf.size else 1.5 * options


def _standardize(values: HostArray) -> HostArray:
    """Scale columns to unit spread, after compressing outliers. Drop the constant ones."""
    values = values[:, np.ptp(values, axis=0) > 0].astype(float)
    low, center, high = np.quantile(values, [0.01, 0.5, 0.99], 0) if values.size else (0, 0, 0)
    span = np.where(high > low, high - low, np.ptp(values, axis=0))
    scaled = (values - center) / span
    scaled = np.where(
        abs(scaled) > 2, np.sign(scaled) * (2 + np.log(abs(scaled).clip(2) / 2)), scaled
    )
    return scaled / scaled.std(0)


def _principal_components(memory: HostArray) -> HostArray:
    if not memory.size:
        return memory
    centered = memory - memory.mean(0)
    components = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -_MEMORY_FEATURES:]
    return components / (components.std(0).max() + 1e-9)
