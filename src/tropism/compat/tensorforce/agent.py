"""Tensorforce's `Agent`."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce import saving, traces
from tropism.compat.tensorforce.adapters import Episode, EpisodeAdapter, StepAdapter, make_adapter
from tropism.compat.tensorforce.arguments import (
    Arguments,
    read_spec,
    unsupported_error,
    warn_inexact,
)
from tropism.compat.tensorforce.specs import Flat, Interface
from tropism.compat.tensorforce.translation.settings import AGENTS, Translator, as_source
from tropism.utils.errors import TropismError, TropismWarning, suggest
from tropism.utils.parsing import read_count, read_number

Folder = str | os.PathLike[str]

_FORMATS = ("checkpoint", "numpy", "hdf5")


class Agent:
    """An agent with Tensorforce's interface. Make one with `create` or `load`.

    `native` is the underlying Tropism agent. `timesteps`, `episodes` and `updates` are counters.
    """

    @classmethod
    def create(cls, agent: Any = None, environment: Any = None, **kwargs: Any) -> "Agent":
        """Create from a key (`"ppo"`), a class, a dict, a JSON file or a function of the states."""
        if isinstance(agent, Agent):
            if changed := [name for name, x in kwargs.items() if agent._arguments.get(name) != x]:
                raise TropismError(f"The agent already exists, and cannot take {changed}.")
            return agent
        kind, arguments = read_spec(agent, "agent", kwargs)
        arguments = {**_env_arguments(environment), **arguments}
        is_class = isinstance(kind, type) and issubclass(kind, Agent)
        return kind(**arguments) if is_class else Agent(kind, arguments)

    @classmethod
    def load(
        cls,
        directory: Folder | None = None,
        filename: str | None = None,
        format: str | None = None,
        environment: Any = None,
        **kwargs: Any,
    ) -> "Agent":
        """Load what `save` or a saver wrote, whichever `format` it was saved with."""
        if format not in (None, *_FORMATS, "saved-model"):
            raise TropismError(f"There is no format={format!r}. {suggest(format, _FORMATS)}")
        saver = _as_dict(kwargs.get("saver")) or {}
        if (directory := directory or saver.get("directory")) is None:
            raise TropismError("Agent.load needs a directory.")
        name = filename or saver.get("filename") or "agent"
        file, saved = saving.find_latest(Path(directory).expanduser(), name)
        kind, arguments = read_spec(kwargs.pop("agent", None), "agent", kwargs)
        arguments = {**saved["arguments"], **_env_arguments(environment), **arguments}
        kind = getattr(kind, "_key", kind) or saved["agent"]
        loaded = Agent(kind, arguments, saving.weights_file(file))
        loaded.timesteps, loaded.episodes, loaded.updates = saved["counts"]
        loaded._interface.masked.update(saved["masked"])
        if isinstance(loaded._adapter, EpisodeAdapter):
            traces.load_batch(saving.batch_file(file), loaded._adapter)
        if loaded._saver is not None:
            loaded._mark_saved(loaded._saver)
        return loaded

    def __init__(self, kind: Any, arguments: Mapping[str, Any], weights: Path | None = None):
        kind = kind.lower() if isinstance(kind, str) else kind
        self._kind: Any = kind
        if kind in (None, "tensorforce", "default"):
            raise unsupported_error(
                "the general agent 'tensorforce'",
                "Name the nearest agent, such as agent='ppo', or write a tropism.extend.Algorithm",
            )
        if not callable(kind) and kind not in (known := [*AGENTS, "random", "constant"]):
            raise TropismError(f"There is no agent {kind!r}. {suggest(kind, known)}")
        spec = Arguments(f"The agent {getattr(kind, '__name__', kind)}", arguments)
        config = Arguments("config", spec.take("config", None) or {})
        masking = config.take("enable_int_action_masking", True)
        interface = Interface(spec.take("states"), spec.take("actions"), masking=masking)
        self._interface = interface
        self.states_spec = interface.states.to_json()
        self.actions_spec = interface.actions.to_json()
        self._arguments = {**arguments, "states": self.states_spec, "actions": self.actions_spec}
        self.max_episode_timesteps = limit = spec.take("max_episode_timesteps", None)
        envs = read_count("parallel_interactions", spec.take("parallel_interactions", 1))
        self.parallel_interactions, self._name = envs, config.take("name", "agent")
        translator = Translator(spec, interface, limit, envs)
        self._translation = translation = translator.translate(kind) if kind in AGENTS else None
        values = spec.take("action_values", None) if kind == "constant" else None
        outputs = {x: _as_dict(spec.take(x, None)) for x in ("saver", "summarizer", "recorder")}
        spec.finish()
        self._adapter = make_adapter(kind, interface, translation, config, values, envs, weights)
        self.native = self._adapter.native
        self._open_outputs(*(None if x is None else Arguments(k, x) for k, x in outputs.items()))
        saver = self._saver
        if weights is None and saver and saving.saved_versions(saver.folder, saver.name):
            raise TropismError(
                f"The saver's directory {saver.folder} holds checkpoints. Continue from them "
                "with Agent.load, or choose another directory."
            )
        self.timesteps = self.episodes = self.updates = 0
        self._open_episodes = [Episode() for _ in range(envs)]
        self._native_updates = self.native.updates if self.native else 0

    def _open_outputs(self, *specs: Arguments | None) -> None:
        saver, summarizer, recorder = specs
        self._saver = None if saver is None else saving.Saver(saver, self._name)
        self._recorder = None if recorder is None else traces.Recorder(recorder, self._interface)
        self._summarizer = None if summarizer is None else saving.Summarizer(summarizer)

    def __str__(self) -> str:
        """Return Python source for the equivalent native settings."""
        if self._translation is None:
            return f"<Agent {self._kind!r}>"
        return as_source(self._translation.algorithm)

    @property
    def _counts(self) -> list[int]:
        return [self.timesteps, self.episodes, self.updates]

    def initialize(self) -> None:
        """Do nothing. Tensorforce needs this call after a constructor, but Tropism does not."""

    def get_specification(self) -> dict[str, Any]:
        return {"agent": self._kind, **self._arguments}

    spec = property(get_specification)

    def restore(
        self, directory: Folder | None = None, filename: str | None = None, format: Any = None
    ) -> None:
        """Load a saved agent into this object. The arguments are those of `load`."""
        loaded = self.load(directory, filename, format, **self.spec)
        if self._summarizer is not None:
            self._summarizer.close()
        vars(self).update(vars(loaded))

    def get_architecture(self) -> str:
        return "" if self._translation is None else as_source(self._translation.algorithm.network)

    def tracked_tensors(self) -> dict[str, Any]:
        raise unsupported_error("tracked_tensors", "Use tropism.appraise(agent.native, states)")

    def initial_internals(self) -> dict[str, Any]:
        carry = self._adapter.initial_carry()
        return {"carry": carry} if carry.size else {}

    def act(
        self,
        states: Any,
        internals: Any = None,
        parallel: Any = 0,
        independent: bool = False,
        deterministic: bool = True,
    ) -> Any:
        """Return the actions, and with `internals` the next ones. Arguments may be batches."""
        batch = self._interface.states.unstack(states)
        batched, steps = batch is not None, batch or [self._interface.states.flatten(states)]
        if independent:
            actions, carries = self._act_independently(steps, internals, batched, deterministic)
        elif internals is not None:
            raise TropismError("internals need independent=True. Otherwise the agent keeps them.")
        else:
            envs = self._env_indices(parallel, len(steps))
            actions = [act_step(self, *pair) for pair in zip(envs, steps, strict=True)]
        result = actions if batched else actions[0]
        if batched and not (isinstance(states, Sequence) and isinstance(states[0], Mapping)):
            result = self._interface.actions.stack(actions)
        if internals is None:
            return result
        next_internals = [{"carry": carry} if carry.size else {} for carry in carries]
        if batched and isinstance(internals, Mapping):
            return result, {name: np.stack(carries) for name in next_internals[0]}
        return result, next_internals if batched else next_internals[0]

    def _act_independently(
        self, steps: list[Flat], internals: Any, batched: bool, deterministic: bool
    ) -> tuple[list[Any], list[Any]]:
        carries: Any = [self._adapter.initial_carry()] * len(steps)
        if carries[0].size:
            try:
                is_list = not isinstance(internals, Mapping)
                carries = [x["carry"] for x in internals] if is_list else internals["carry"]
            except (KeyError, TypeError):
                raise TropismError(
                    "The agent is recurrent, so it needs internals: those of initial_internals(), "
                    "and then those that act returned."
                ) from None
            carries = carries if batched else [carries]
        inputs = zip(steps, carries, strict=True)
        pairs = [self._adapter.act_independently(*x, deterministic) for x in inputs]
        return [self._interface.actions.cast(x) for x, _ in pairs], [x for _, x in pairs]

    def _env_indices(self, parallel: Any, count: int) -> list[int]:
        envs = [parallel] if type(parallel) is int else np.atleast_1d(parallel).tolist()
        if len(set(envs)) != count or not set(envs) <= set(range(self.parallel_interactions)):
            raise TropismError(
                f"parallel must be {count} different number(s) below parallel_interactions="
                f"{self.parallel_interactions}, got {parallel!r}. Or is the shape of a state wrong?"
            )
        return envs

    def observe(self, reward: Any = 0.0, terminal: Any = False, parallel: Any = 0) -> int:
        """Complete the step, and return the number of new updates. Arguments may be batches."""
        updates_before = self.updates
        sizes = {np.size(x) for x in (reward, terminal, parallel) if np.ndim(x)}
        if len(sizes) > 1:
            raise TropismError("observe needs as many rewards as terminals and parallel numbers.")
        count = max(sizes, default=1)
        if count > 1 and not np.any(parallel):
            parallel = range(count)
        envs = self._env_indices(parallel, count)
        columns = [np.ravel(x).tolist() * (count // np.size(x)) for x in (reward, terminal)]
        for step in zip(envs, *columns, strict=True):
            observe_step(self, *step)
        return self.updates - updates_before

    def _clip_reward(self, reward: float) -> float:
        low, high = self._translation.reward_range if self._translation else (reward, reward)
        return min(max(reward, low), high)

    def _record_progress(self, ended: Episode | None = None) -> None:
        """Count new updates, summarise an episode that has ended, and checkpoint if one is due."""
        if self.native is not None:
            self.updates += self.native.updates - self._native_updates
            self._native_updates = self.native.updates
        if self._summarizer is not None and ended is not None:
            row = {"episode-return": sum(ended.rewards), "episode-length": len(ended.rewards)}
            self._summarizer.add(row | (self.native.metrics if self.native else {}), self.timesteps)
        if self._saver is not None and self._saver.is_due(getattr(self, self._saver.unit)):
            self._checkpoint(self._saver)

    def _checkpoint(self, saver: saving.Saver) -> None:
        self._write(saver.folder, saver.name, saver.unit, by_saver=True)
        self._mark_saved(saver)
        saver.delete_old_checkpoints()

    def _mark_saved(self, saver: saving.Saver) -> None:
        saver.last_count, saver.saved_counts = getattr(self, saver.unit), self._counts

    def reset(self) -> None:
        """Abandon the episodes in progress."""
        for env, episode in enumerate(self._open_episodes):
            if episode.states:
                self._adapter.end_episode(env, episode)
                self._open_episodes[env] = Episode()

    def experience(
        self, states: Any, actions: Any, terminal: Any, reward: Any, internals: Any = None
    ) -> None:
        """Add whole episodes to learn from. `internals` are recomputed from the states."""
        episodes = traces.split_episodes(self._interface, states, actions, terminal, reward)
        self._adapter.experience(self._prepare_episodes(episodes, "experience"))
        self.timesteps += len(reward)
        self.episodes += len(episodes)

    def _prepare_episodes(self, episodes: list[Episode], method: str) -> list[Episode]:
        if any(episode.states for episode in self._open_episodes):
            raise TropismError(f"{method} was called during an episode. End it, or call reset.")
        for episode in episodes:
            episode.rewards = list(map(self._clip_reward, episode.rewards))
        return episodes

    def update(self) -> None:
        self._adapter.update()
        self._record_progress()

    def pretrain(
        self,
        directory: Folder,
        num_iterations: int,
        num_traces: int = 1,
        num_updates: int = 1,
        extension: str = ".npz",
    ) -> None:
        """Imitate all the recorder's traces in the directory."""
        if not isinstance(self._adapter, StepAdapter):
            raise TropismError("This agent does not learn.")
        episodes = traces.read_directory(self._interface, Path(directory).expanduser(), extension)
        data = self._adapter.to_native(self._prepare_episodes(episodes, "pretrain"))
        warn_inexact("pretrain", "it is tropism.imitate on all traces, whatever the counts given")
        tropism.imitate(self.native, data, progress=False)
        self._record_progress()

    def save(
        self,
        directory: Folder,
        filename: str | None = None,
        format: str = "checkpoint",
        append: str | None = None,
    ) -> str:
        """Write the native agent's file and a JSON description, and return the file's path."""
        if format == "saved-model":
            raise unsupported_error("format='saved-model'", saving.RETRAIN.partition(". ")[2])
        if format not in _FORMATS or append not in (None, *saving.UNITS):
            raise TropismError(f"There is no format={format!r} with append={append!r}.")
        if format != "checkpoint":
            warn_inexact("format", "the agent is saved as safetensors, for Agent.load")
        return self._write(Path(directory).expanduser(), filename or self._name, append)

    def _write(self, folder: Path, name: str, unit: str | None, by_saver: bool = False) -> str:
        if callable(self._kind):
            raise TropismError("An agent that is a function cannot be saved.")
        file = folder / (f"{name}-{getattr(self, unit)}.json" if unit else f"{name}.json")
        if isinstance(self._adapter, EpisodeAdapter):
            traces.save_batch(saving.batch_file(file), self._adapter)
        if self.native is not None:
            with warnings.catch_warnings(action="ignore", category=TropismWarning):
                self.native.save(saving.weights_file(file), replay=True)
        info = {"agent": self._kind, "arguments": self._arguments, "by_saver": by_saver}
        info |= {"name": name, "counts": self._counts, "masked": sorted(self._interface.masked)}
        saving.write_description(file, info)
        return str(saving.weights_file(file) if self.native else file)

    def close(self) -> None:
        """Write the saver's final checkpoint, and flush the recorder and the summarizer."""
        if self._saver is not None and self._saver.saved_counts != self._counts:
            self._checkpoint(self._saver)
        if self._recorder is not None:
            self._recorder.flush()
        if self._summarizer is not None:
            self._summarizer.close()
        self._saver = self._summarizer = None


# The Runner uses the next three functions, which are not part of Tensorforce's interface.


def interface_of(agent: Agent) -> Interface:
    return agent._interface


def act_step(agent: Agent, env: int, states: Flat) -> Any:
    """Return the training action for one environment, and add the step to its episode."""
    episode = agent._open_episodes[env]
    if len(episode.actions) > len(episode.rewards):
        raise TropismError("act was called twice. Call observe, or act with independent=True.")
    states = {name: np.array(x) for name, x in states.items()}
    action = agent._interface.actions.cast(agent._adapter.act(env, episode, states))
    episode.states.append(states)
    episode.actions.append(agent._interface.actions.cast(action))
    agent.timesteps += 1
    return action


def observe_step(agent: Agent, env: int, reward: Any, end: Any, final: Flat | None = None) -> None:
    """Complete one environment's step. `final` holds the states after an episode's last step."""
    episode, end = agent._open_episodes[env], traces.read_terminal(end)
    if len(episode.actions) == len(episode.rewards):
        raise TropismError("observe was called with no action pending. Call act first.")
    if (reward := read_number("reward", reward)) is None:
        raise TropismError("reward must be a finite number, got None.")
    if not end and len(episode.actions) >= (agent.max_episode_timesteps or math.inf):
        raise TropismError(
            f"The episode has max_episode_timesteps={agent.max_episode_timesteps} steps, and no "
            "terminal. Give 2 there, as an environment from Environment.create does."
        )
    episode.rewards.append(agent._clip_reward(reward))
    if end:
        episode.terminal, episode.final = end, final
        agent._open_episodes[env], agent.episodes = Episode(), agent.episodes + 1
        agent._adapter.end_episode(env, episode)
        if agent._recorder is not None:
            agent._recorder.add(episode, agent.episodes)
    agent._record_progress(episode if end else None)


def _env_arguments(environment: Any) -> dict[str, Any]:
    """Return the agent's arguments that the environment determines."""
    if environment is None:
        return {}
    if not hasattr(environment, "execute"):
        raise TropismError(f"environment must come from Environment.create, got {environment!r}.")
    arguments = {"states": environment.states(), "actions": environment.actions()}
    if (limit := environment.max_episode_timesteps()) is not None:
        arguments["max_episode_timesteps"] = limit
    return arguments | ({"parallel_interactions": n} if (n := environment.num_actors()) > 1 else {})


def _as_dict(spec: Any) -> Any:
    return {"directory": spec} if isinstance(spec, str | os.PathLike) else spec
