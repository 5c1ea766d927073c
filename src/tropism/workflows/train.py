"""`train`: from an environment and settings to an agent."""

import contextlib
import json
import math
import numbers
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent import saving
from tropism.agent.agent import Agent, require_settings
from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.core.counts import read_count
from tropism.core.errors import TropismError
from tropism.drivers import Driver, driver_for
from tropism.envs.opening import open_envs
from tropism.reports.progress import ProgressBar
from tropism.reports.tally import Row
from tropism.storage.runs import Run

_ROW_STEPS = 1000
"""A row of metrics covers whole rollouts, and at least this many steps."""

_TICK = 0.2
"""Seconds between two readings of the step count for the progress bar."""


def train(
    env: Any,
    algorithm: Algorithm | Agent,
    *,
    steps: int,
    seed: int | None = None,
    envs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callable[[Row], bool | None] | None = None,
    progress: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    max_seconds: float | None = None,
) -> Agent:
    """Train a new agent, or an existing one further, and return it.

    Args:
        env: A Gymnasium id (`"module:Id-v0"` too), an environment, a function that makes one, a
            vector environment, or a compiled environment such as `"tropism/CartPole-v1"`.
        algorithm: Settings such as `PPO()`, or an `Agent` to train for `steps` more.
        steps: Environment steps, summed over all environments and rounded up to a whole rollout.
        seed: For a new agent the default is 0. An existing one goes on from its own generator.
        envs: How many environments to run. An instance fixes that; otherwise the algorithm chooses.
        out: A folder for the settings, the metrics and the agent. Without it nothing is written.
        callback: Gets each row of metrics. If it returns True, training stops.
        progress: Whether to show progress on standard error.
        env_kwargs: Arguments for making the environment.
        max_seconds: Stop after this much wall time, even if steps remain.
    """
    steps = read_count("steps", steps)
    envs = None if envs is None else read_count("envs", envs)
    seed = None if seed is None else read_count("seed", seed, minimum=0)
    if not (max_seconds is None or (isinstance(max_seconds, numbers.Real) and max_seconds > 0)):
        raise TropismError(f"max_seconds must be a number above 0, got {max_seconds!r}.")
    if not (callback is None or callable(callback)):
        raise TropismError(f"callback must be one function, got {callback!r}.")
    deadline = time.monotonic() + (max_seconds or math.inf)
    settings = algorithm.algorithm if isinstance(algorithm, Agent) else require_settings(algorithm)

    with open_envs(env, envs, settings.default_envs, env_kwargs) as opened:
        spaces = opened.observation_space, opened.action_space
        if isinstance(algorithm, Agent):
            agent = algorithm
            agent._learner.problem.require_spaces(*spaces)
            agent._leave_own_loop()
        else:
            agent = Agent(settings, *spaces, seed=seed or 0, envs=opened.size)
            agent.envs = 1
        learner = agent._learner
        learner.reseed(learner.seed if seed is None else seed)
        learner.bind(steps)
        driver = driver_for(learner, opened)

        with contextlib.ExitStack() as stack:
            run = None if out is None else Run(Path(out).expanduser())
            if run is not None:
                stack.enter_context(_kept(run, learner, _describe(learner, env, env_kwargs, steps)))
            bar = stack.enter_context(ProgressBar(steps, enabled=progress))
            for row in _rows(learner, driver, steps, deadline, bar, watched=callback is not None):
                agent._metrics = row
                if run is not None:
                    run.log(row)
                if callback is not None and _is_true(callback(dict(row))):
                    break
    agent._warn_if_untrained()
    return agent


def _is_true(answer: Any) -> bool:
    """Not merely truthy: a callback may end in `file.write`, which returns a count."""
    return answer is True or answer is np.True_


@contextlib.contextmanager
def _kept(run: Run, learner: Learner, description: dict[str, Any]) -> Iterator[None]:
    """Saves the agent at the end, and after an error or Ctrl-C too if it has learned anything."""
    run.create(description)
    finished = False
    try:
        yield
        finished = True
    finally:
        if finished or learner.updates:
            saving.save(learner, run.checkpoint(learner.steps), replay=True)
        else:
            run.release()


def _rows(
    learner: Learner, driver: Driver, steps: int, deadline: float, bar: ProgressBar, watched: bool
) -> Iterator[Row]:
    """Train until the steps or the time are spent, yielding the metrics of each stretch.

    While a callback is watching, the agent is never ahead of the row that it sees.
    """
    first_step, rollout = learner.steps, math.prod(learner.rollout_shape)
    began = next_tick = time.monotonic()

    def should_stop() -> bool:
        nonlocal next_tick
        now = time.monotonic()
        if now >= next_tick:
            bar.show(learner.steps - first_step)
            next_tick = now + _TICK
        return now >= deadline

    while (left := first_step + steps - learner.steps) > 0:
        per_row = math.ceil(min(left, _ROW_STEPS) / rollout)
        most = per_row if watched else math.ceil(left / rollout)
        counts = Counter(steps=learner.steps, updates=learner.updates)
        for tally in driver.run(per_row, most, should_stop):
            counts.update(steps=tally.steps, updates=tally.updates)
            bar.add(tally)
            if counts["steps"] == learner.steps:
                bar.show(learner.steps - first_step)
            speed = {"steps_per_second": tally.steps / tally.seconds}
            yield {**counts, "seconds": time.monotonic() - began, **speed, **tally.row()}
        if time.monotonic() >= deadline:
            return


def _describe(
    learner: Learner, env: Any, env_kwargs: Mapping[str, Any] | None, steps: int
) -> dict[str, Any]:
    """For `run.json`. The environment is named only if an id and plain data make it again."""
    kwargs = dict(env_kwargs or {})
    try:
        json.dumps(kwargs)
    except TypeError:
        env, kwargs = None, {}
    return {
        "env": env if isinstance(env, str) else None,
        "env_kwargs": kwargs,
        "steps": learner.steps + steps,
        "seed": learner.seed,
        "envs": learner.problem.envs,
        **saving.describe(learner),
    }
