"""Tensorforce's `Runner`."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tropism.compat.tensorforce.agent import Agent
from tropism.compat.tensorforce.arguments import refusal
from tropism.compat.tensorforce.environment import SOCKETS, Environment
from tropism.compat.tensorforce.specs import Flat
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

_STATISTICS = ("returns", "timesteps", "seconds", "agent_seconds", "env_seconds")


@dataclasses.dataclass
class _Lane:
    """An episode in progress."""

    number: int
    states: Flat
    internals: Any
    """None while training."""
    began: float = dataclasses.field(default_factory=time.perf_counter)
    earned: float = 0.0
    timesteps: int = 0
    agent_seconds: float = 0.0
    env_seconds: float = 0.0


class Runner:
    """Plays an agent in environments, which step side by side.

    After or during `run`, `episode_returns`, `episode_timesteps`, `episode_seconds`,
    `episode_agent_seconds` and `episode_env_seconds` list its episodes, and the same with
    `evaluation_` those that were evaluations. `timesteps`, `episodes` and `updates` count within
    the run, and `episode_return` and `episode_timestep` within each environment's latest episode.
    """

    episode_returns: list[float]
    evaluation_returns: list[float]

    def __init__(
        self,
        agent: Any,
        environment: Any = None,
        max_episode_timesteps: int | None = None,
        num_parallel: int | None = None,
        environments: Iterable[Any] | None = None,
        evaluation: bool = False,
        remote: str | None = None,
        blocking: bool = False,
        host: Any = None,
        port: Any = None,
    ) -> None:
        if remote not in (None, "multiprocessing") or host is not None or port is not None:
            raise refusal("environments behind sockets", SOCKETS)
        if (environment is None) == (environments is None):
            raise TropismError("Runner needs either environment or environments.")
        count = 1 if num_parallel is None else read_count("num_parallel", num_parallel)
        sources = [environment] * count if environments is None else list(environments)
        if num_parallel not in (None, len(sources)) or (evaluation and len(sources) < 2):
            raise TropismError(
                "num_parallel must match environments; evaluation needs two or more."
            )
        with contextlib.ExitStack() as stack:
            self._each: Callable[..., Iterable[Any]] = map
            if remote is not None:
                self._each = stack.enter_context(ThreadPoolExecutor(len(sources))).map

            def made(source: Any) -> Environment:
                found = Environment.create(source, max_episode_timesteps, remote=remote)
                if remote or not isinstance(source, Environment):
                    stack.callback(found.close)
                return found

            first = made(sources[0])
            repeated = environments is None and count > 1
            self._vector = repeated and not evaluation and first.is_vectorizable()
            self._joint = self._vector or first.num_actors() > 1
            if repeated and isinstance(environment, Environment) and not (self._vector or remote):
                raise TropismError("num_parallel needs a class or a specification, not an object.")
            self.environments = [first, *self._each(made, [] if self._joint else sources[1:])]
            self._size, self.evaluation = max(len(sources), first.num_actors()), evaluation
            self.agent = self._agent(agent, self._size - evaluation)
            if self.agent is not agent:
                stack.callback(self.agent.close)
            self._stack = stack.pop_all()

    def _agent(self, given: Any, lanes: int) -> Agent:
        options: dict[str, Any] = {"parallel_interactions": lanes} if lanes > 1 else {}
        if isinstance(given, Mapping) and "directory" in given:
            return Agent.load(**{**options, **given}, environment=self.environments[0])
        made = isinstance(given, Agent)
        agent = given if made else Agent.create(given, self.environments[0], **options)
        if agent.parallel_interactions < lanes:
            raise TropismError(f"The agent needs parallel_interactions={lanes} or more.")
        return agent

    def close(self) -> None:
        """Close the agent and the environments, unless they were given as objects."""
        self._stack.close()

    def run(
        self,
        num_episodes: int | None = None,
        num_timesteps: int | None = None,
        num_updates: int | None = None,
        batch_agent_calls: bool = False,
        sync_timesteps: bool = False,
        sync_episodes: bool = False,
        num_sleep_secs: float = 0.001,
        callback: Any = None,
        callback_episode_frequency: int | None = None,
        callback_timestep_frequency: int | None = None,
        use_tqdm: bool = True,
        mean_horizon: int = 1,
        evaluation: bool = False,
        save_best_agent: Any = None,
        evaluation_callback: Callable[["Runner"], float | None] | None = None,
    ) -> None:
        """Until a limit is reached, or a `callback(runner, parallel)` returns False.

        All `num_episodes` are played out. `num_timesteps` ends episodes as a time limit does.
        """
        from rich.console import Console
        from rich.progress import Progress

        if evaluation and (self._size > 1 or num_updates):
            raise TropismError("evaluation=True needs one environment, and makes no updates.")
        if save_best_agent is not None and not (evaluation or self.evaluation):
            raise TropismError("save_best_agent needs evaluation=True, here or for the Runner.")
        given = {"episodes": num_episodes, "timesteps": num_timesteps, "updates": num_updates}
        limits = {k: read_count(f"num_{k}", x) for k, x in given.items() if x is not None}
        self.num_episodes, self.num_timesteps, self.num_updates = (
            limits.get(unit, math.inf) for unit in given
        )
        self._start(evaluation, save_best_agent, evaluation_callback, mean_horizon)
        callbacks = [] if callback is None else [callback] if callable(callback) else callback
        every = callback_episode_frequency or (math.inf if callback_timestep_frequency else 1)
        console = Console(stderr=True)
        shown = use_tqdm and console.is_terminal
        with Progress(console=console, redirect_stdout=False, disable=not shown) as bar:
            unit = next(iter(limits), "episodes")
            task = bar.add_task(unit, total=limits.get(unit))
            try:
                for lane, ended in self._steps(sync_episodes):
                    due = ended and self.episodes % every == 0
                    due |= lane.timesteps % (callback_timestep_frequency or math.inf) == 0
                    answers = [call(self, lane.number) for call in callbacks if due]
                    if ended:
                        text = (
                            f"return {statistics.fmean(self.episode_returns[-mean_horizon:]):.5g}"
                        )
                        bar.update(task, completed=getattr(self, unit), description=text)
                    refused = any(x is False or x is np.False_ for x in answers)
                    if refused or self.updates >= self.num_updates:
                        break
            finally:
                self.agent.reset()

    def _start(self, evaluation: bool, best: Any, judge: Any, horizon: int) -> None:
        self.agent.reset()
        self.timesteps = self.episodes = self.updates = 0
        self.episode_return, self.episode_timestep = [0.0] * self._size, [0] * self._size
        for name in _STATISTICS:
            setattr(self, f"episode_{name}", own := list[float]())
            setattr(self, f"evaluation_{name}", [] if self.evaluation else own)
        self.episode_rewards, self.evaluation_rewards = (
            self.episode_returns,
            self.evaluation_returns,
        )
        self._evaluated = self._size - 1 if evaluation or self.evaluation else None
        self._best, self._judge, self._horizon = best, judge, horizon
        self.best_evaluation_score: float | None = None

    def _steps(self, sync_episodes: bool) -> Iterator[tuple[_Lane, bool]]:
        """Each step that counts towards the limits, and whether it ended its episode."""
        lanes, updates = dict[int, _Lane](), self.agent.updates
        aside = {self._evaluated} if self.evaluation else set()
        while self.timesteps < self.num_timesteps and (
            self.episodes < self.num_episodes or lanes.keys() - aside
        ):
            if not lanes or not (sync_episodes or self._joint):
                free = [n for n in range(self._size) if n not in lanes]
                room = self.num_episodes - self.episodes - len(lanes.keys() - aside)
                lanes |= self._begun([n for i, n in enumerate(free) if i < room or n in aside])
            acting = list(lanes.values())
            last = self.timesteps + len(lanes.keys() - aside) >= self.num_timesteps
            actions, began = list(map(self._act, acting)), time.perf_counter()
            results = self._executed(acting, actions)
            waited = time.perf_counter() - began
            for lane, (states, terminal, reward) in zip(acting, results, strict=True):
                counts = lane.number not in aside
                terminal = terminal or 2 * (last and counts)
                lane.env_seconds += waited
                self._observe(lane, states, terminal, reward)
                if terminal:
                    self._end(lanes.pop(lane.number))
                if counts:
                    self.timesteps += 1
                    self.episodes += bool(terminal)
                    self.updates = self.agent.updates - updates
                    yield lane, bool(terminal)

    def _begun(self, numbers: list[int]) -> dict[int, _Lane]:
        spec = self.agent._interface.states
        if self._joint:
            indices, states = self.environments[0].reset(len(numbers) if self._vector else None)
            numbers, rows = list(map(int, indices)), spec.rows(states) or []
        else:
            rows = list(self._each(lambda n: spec.flat(self.environments[n].reset()), numbers))
        return {
            n: _Lane(n, row, self.agent.initial_internals() if n == self._evaluated else None)
            for n, row in zip(numbers, rows, strict=True)
        }

    def _observe(self, lane: _Lane, states: Any, terminal: Any, reward: float) -> None:
        began = time.perf_counter()
        if lane.internals is None:
            self.agent._observe(lane.number, reward, terminal, states if terminal else None)
        lane.agent_seconds += time.perf_counter() - began
        lane.states, lane.timesteps, lane.earned = states, lane.timesteps + 1, lane.earned + reward
        self.episode_return[lane.number] = lane.earned
        self.episode_timestep[lane.number] = lane.timesteps

    def _act(self, lane: _Lane) -> Any:
        began = time.perf_counter()
        if lane.internals is None:
            action = self.agent._act(lane.number, lane.states)
        else:
            action, lane.internals = self.agent.act(lane.states, lane.internals, independent=True)
        lane.agent_seconds += time.perf_counter() - began
        return action

    def _executed(self, lanes: list[_Lane], actions: list[Any]) -> list[tuple[Any, Any, float]]:
        interface = self.agent._interface
        if self._joint:
            indices, states, *rest = self.environments[0].execute(
                interface.actions.stacked(actions)
            )
            rows = interface.states.rows(states) if len(indices) else []
            going = dict(zip(map(int, indices), rows or [], strict=True))
            return [
                (going.get(x.number), t, float(r)) for x, t, r in zip(lanes, *rest, strict=True)
            ]

        def execute(lane: _Lane, action: Any) -> tuple[Any, Any, float]:
            states, terminal, reward = self.environments[lane.number].execute(action)
            flat = None if states is None else interface.states.flat(states)
            return flat and {k: np.array(x) for k, x in flat.items()}, terminal, float(reward)

        return list(self._each(execute, lanes, actions))

    def _end(self, lane: _Lane) -> None:
        kind = "episode" if lane.internals is None else "evaluation"
        if self._joint:
            own = self.environments[0].episode_return(parallel=lane.number)
        else:
            own = self.environments[lane.number].episode_return()
        seconds = time.perf_counter() - lane.began, lane.agent_seconds, lane.env_seconds
        values = lane.earned if own is None else own, lane.timesteps, *seconds
        for name, value in zip(_STATISTICS, values, strict=True):
            getattr(self, f"{kind}_{name}").append(value)
        if lane.internals is not None:
            score = None if self._judge is None else self._judge(self)
            if score is None:
                score = statistics.fmean(self.evaluation_returns[-self._horizon :])
            if self.best_evaluation_score is None or score > self.best_evaluation_score:
                self.best_evaluation_score = score
                if self._best is not None:
                    self.agent.save(self._best, "best-model")
