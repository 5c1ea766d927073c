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

from tropism.compat.tensorforce.agent import Agent, act_step, interface_of, observe_step
from tropism.compat.tensorforce.environment import Environment, refuse_sockets
from tropism.compat.tensorforce.specs import Flat
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

_STATISTICS = ("returns", "timesteps", "seconds", "agent_seconds", "env_seconds")


@dataclasses.dataclass
class _Episode:
    """An episode in progress."""

    env_index: int
    states: Flat
    internals: Any
    """The agent's internals in an evaluation episode, and None in a training episode."""
    start: float = dataclasses.field(default_factory=time.perf_counter)
    episode_return: float = 0.0
    timesteps: int = 0
    agent_seconds: float = 0.0
    env_seconds: float = 0.0


class Runner:
    """Runs an agent in one or more environments, which step together.

    After or during `run`, `episode_returns`, `episode_timesteps`, `episode_seconds`,
    `episode_agent_seconds` and `episode_env_seconds` list its episodes. The same names with
    `evaluation_` list its evaluation episodes. `timesteps`, `episodes` and `updates` count within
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
        refuse_sockets(remote, host, port)
        if (environment is None) == (environments is None):
            raise TropismError("Runner needs either environment or environments.")
        count = 1 if num_parallel is None else read_count("num_parallel", num_parallel)
        sources = [environment] * count if environments is None else list(environments)
        if num_parallel not in (None, len(sources)) or (evaluation and len(sources) < 2):
            raise TropismError(
                "num_parallel must match environments; evaluation needs two or more."
            )
        with contextlib.ExitStack() as stack:
            self._map: Callable[..., Iterable[Any]] = map
            if remote is not None:
                self._map = stack.enter_context(ThreadPoolExecutor(len(sources))).map

            def create(source: Any) -> Environment:
                env = Environment.create(source, max_episode_timesteps, remote=remote)
                if remote or not isinstance(source, Environment):
                    stack.callback(env.close)
                return env

            first = create(sources[0])
            repeated = environments is None and count > 1
            self._vectorized = repeated and not evaluation and first.is_vectorizable()
            # If batched, the first environment steps all instances or actors in one call.
            self._batched = self._vectorized or first.num_actors() > 1
            shared = repeated and isinstance(environment, Environment)
            if shared and not (self._vectorized or remote):
                raise TropismError("num_parallel needs a class or a specification, not an object.")
            self.environments = [first, *self._map(create, [] if self._batched else sources[1:])]
            self._size, self.evaluation = max(len(sources), first.num_actors()), evaluation
            self.agent = self._make_agent(agent, self._size - evaluation)
            if self.agent is not agent:
                stack.callback(self.agent.close)
            self._stack = stack.pop_all()

    def _make_agent(self, spec: Any, envs: int) -> Agent:
        options: dict[str, Any] = {"parallel_interactions": envs} if envs > 1 else {}
        first = self.environments[0]
        if isinstance(spec, Mapping) and "directory" in spec:
            return Agent.load(**{**options, **spec}, environment=first)
        agent = spec if isinstance(spec, Agent) else Agent.create(spec, first, **options)
        if agent.parallel_interactions < envs:
            raise TropismError(f"The agent needs parallel_interactions={envs} or more.")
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
        """Run until a limit is reached, or a `callback(runner, parallel)` returns False.

        All `num_episodes` run to their end. `num_timesteps` truncates the episodes in progress.
        """
        from rich.console import Console
        from rich.progress import Progress

        if evaluation and (self._size > 1 or num_updates):
            raise TropismError("evaluation=True needs one environment, and makes no updates.")
        if save_best_agent is not None and not (evaluation or self.evaluation):
            raise TropismError("save_best_agent needs evaluation=True, here or for the Runner.")
        units = {"episodes": num_episodes, "timesteps": num_timesteps, "updates": num_updates}
        limits = {k: read_count(f"num_{k}", x) for k, x in units.items() if x is not None}
        self.num_episodes = limits.get("episodes", math.inf)
        self.num_timesteps = limits.get("timesteps", math.inf)
        self.num_updates = limits.get("updates", math.inf)
        self._start(evaluation, save_best_agent, evaluation_callback, mean_horizon)
        callbacks = [] if callback is None else [callback] if callable(callback) else callback
        every = callback_episode_frequency or (math.inf if callback_timestep_frequency else 1)
        console = Console(stderr=True)
        show_bar = use_tqdm and console.is_terminal
        with Progress(console=console, redirect_stdout=False, disable=not show_bar) as bar:
            unit = next(iter(limits), "episodes")
            task = bar.add_task(unit, total=limits.get(unit))
            try:
                for episode, ended in self._steps(sync_episodes):
                    due = ended and self.episodes % every == 0
                    due |= episode.timesteps % (callback_timestep_frequency or math.inf) == 0
                    results = [call(self, episode.env_index) for call in callbacks if due]
                    if ended:
                        mean = statistics.fmean(self.episode_returns[-mean_horizon:])
                        text = f"return {mean:.5g}"
                        bar.update(task, completed=getattr(self, unit), description=text)
                    stopped = any(x is False or x is np.False_ for x in results)
                    if stopped or self.updates >= self.num_updates:
                        break
            finally:
                self.agent.reset()

    def _start(self, evaluation: bool, best_folder: Any, score_fn: Any, horizon: int) -> None:
        self.agent.reset()
        self.timesteps = self.episodes = self.updates = 0
        self.episode_return, self.episode_timestep = [0.0] * self._size, [0] * self._size
        for name in _STATISTICS:
            setattr(self, f"episode_{name}", values := list[float]())
            setattr(self, f"evaluation_{name}", [] if self.evaluation else values)
        self.episode_rewards = self.episode_returns
        self.evaluation_rewards = self.evaluation_returns
        self._eval_index = self._size - 1 if evaluation or self.evaluation else None
        self._best_folder, self._score_fn, self._horizon = best_folder, score_fn, horizon
        self.best_evaluation_score: float | None = None

    def _steps(self, sync_episodes: bool) -> Iterator[tuple[_Episode, bool]]:
        """Yield the episode of each step that counts towards the limits, and whether it ended."""
        active, updates_before = dict[int, _Episode](), self.agent.updates
        uncounted = {self._eval_index} if self.evaluation else set()
        while self.timesteps < self.num_timesteps and (
            self.episodes < self.num_episodes or active.keys() - uncounted
        ):
            if not active or not (sync_episodes or self._batched):
                idle = [n for n in range(self._size) if n not in active]
                left = self.num_episodes - self.episodes - len(active.keys() - uncounted)
                active |= self._reset([n for i, n in enumerate(idle) if i < left or n in uncounted])
            episodes = list(active.values())
            last = self.timesteps + len(active.keys() - uncounted) >= self.num_timesteps
            actions, start = list(map(self._act, episodes)), time.perf_counter()
            results = self._execute(episodes, actions)
            env_seconds = time.perf_counter() - start
            for episode, (states, terminal, reward) in zip(episodes, results, strict=True):
                counted = episode.env_index not in uncounted
                terminal = terminal or 2 * (last and counted)
                episode.env_seconds += env_seconds
                self._observe(episode, states, terminal, reward)
                if terminal:
                    self._end_episode(active.pop(episode.env_index))
                if counted:
                    self.timesteps += 1
                    self.episodes += bool(terminal)
                    self.updates = self.agent.updates - updates_before
                    yield episode, bool(terminal)

    def _reset(self, envs: list[int]) -> dict[int, _Episode]:
        spec = interface_of(self.agent).states
        if self._batched:
            indices, states = self.environments[0].reset(len(envs) if self._vectorized else None)
            envs, batch = list(map(int, indices)), spec.unstack(states) or []
        else:
            batch = list(self._map(lambda n: spec.flatten(self.environments[n].reset()), envs))
        return {
            n: _Episode(n, x, self.agent.initial_internals() if n == self._eval_index else None)
            for n, x in zip(envs, batch, strict=True)
        }

    def _observe(self, episode: _Episode, states: Any, terminal: Any, reward: float) -> None:
        env, start = episode.env_index, time.perf_counter()
        if episode.internals is None:
            observe_step(self.agent, env, reward, terminal, states if terminal else None)
        episode.agent_seconds += time.perf_counter() - start
        episode.states = states
        self.episode_return[env] = episode.episode_return = episode.episode_return + reward
        self.episode_timestep[env] = episode.timesteps = episode.timesteps + 1

    def _act(self, episode: _Episode) -> Any:
        states, start = episode.states, time.perf_counter()
        if episode.internals is None:
            action = act_step(self.agent, episode.env_index, states)
        else:
            action, episode.internals = self.agent.act(states, episode.internals, independent=True)
        episode.agent_seconds += time.perf_counter() - start
        return action

    def _execute(self, active: list[_Episode], actions: list[Any]) -> list[tuple[Any, Any, float]]:
        """Step the environments, and return the states, terminal and reward of each episode."""
        interface = interface_of(self.agent)
        if self._batched:
            indices, states, *rest = self.environments[0].execute(interface.actions.stack(actions))
            batch = interface.states.unstack(states) if len(indices) else []
            ongoing = dict(zip(map(int, indices), batch or [], strict=True))
            steps = zip(active, *rest, strict=True)
            return [(ongoing.get(x.env_index), end, float(reward)) for x, end, reward in steps]

        def execute(episode: _Episode, action: Any) -> tuple[Any, Any, float]:
            states, terminal, reward = self.environments[episode.env_index].execute(action)
            flat = None if states is None else interface.states.flatten(states)
            return flat and {k: np.array(x) for k, x in flat.items()}, terminal, float(reward)

        return list(self._map(execute, active, actions))

    def _end_episode(self, episode: _Episode) -> None:
        """Record an episode's statistics. After an evaluation, save the agent if it is the best."""
        kind = "episode" if episode.internals is None else "evaluation"
        if self._batched:
            reported = self.environments[0].episode_return(parallel=episode.env_index)
        else:
            reported = self.environments[episode.env_index].episode_return()
        seconds = time.perf_counter() - episode.start, episode.agent_seconds, episode.env_seconds
        values = episode.episode_return if reported is None else reported, episode.timesteps
        for name, value in zip(_STATISTICS, (*values, *seconds), strict=True):
            getattr(self, f"{kind}_{name}").append(value)
        if episode.internals is not None:
            score = None if self._score_fn is None else self._score_fn(self)
            if score is None:
                score = statistics.fmean(self.evaluation_returns[-self._horizon :])
            if self.best_evaluation_score is None or score > self.best_evaluation_score:
                self.best_evaluation_score = score
                if self._best_folder is not None:
                    self.agent.save(self._best_folder, "best-model")
