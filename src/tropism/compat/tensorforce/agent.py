"""Tensorforce's `Agent`."""

import math
import os
import random
import secrets
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce import saving, traces
from tropism.compat.tensorforce.adapters import Episode, Episodic, Learning, Player, stretched
from tropism.compat.tensorforce.arguments import (
    Arguments,
    approximated,
    refusal,
    specified,
)
from tropism.compat.tensorforce.constant import unlearning
from tropism.compat.tensorforce.specs import Flat, Interface
from tropism.compat.tensorforce.translation.settings import (
    AGENTS,
    Translation,
    Translator,
    as_source,
)
from tropism.utils.errors import TropismError, TropismWarning, suggest
from tropism.utils.parsing import read_count, read_number

Folder = str | os.PathLike[str]

_FORMATS = ("checkpoint", "numpy", "hdf5")
_WITHOUT_EFFECT = ("buffer_observe", "create_tf_assertions", "eager_mode", "tf_log_level")
"""These only tune how TensorFlow runs."""


class Agent:
    """Make one with `create` or `load`. `native` is the Tropism agent that does the work.

    `timesteps`, `episodes` and `updates` count what it has done.
    """

    @classmethod
    def create(cls, agent: Any = None, environment: Any = None, **kwargs: Any) -> "Agent":
        """From a key such as `"ppo"`, a class, a dict, a JSON file, or a function of the states."""
        if isinstance(agent, Agent):
            if changed := [name for name, x in kwargs.items() if agent._arguments.get(name) != x]:
                raise TropismError(f"The agent is made already, and cannot take {changed}.")
            return agent
        kind, given = specified(agent, "agent", kwargs)
        given = {**_taken_from(environment), **given}
        is_class = isinstance(kind, type) and issubclass(kind, Agent)
        return kind(**given) if is_class else Agent(kind, given)

    @classmethod
    def load(
        cls,
        directory: Folder | None = None,
        filename: str | None = None,
        format: str | None = None,
        environment: Any = None,
        **kwargs: Any,
    ) -> "Agent":
        """What `save` or a saver wrote, in whichever `format` was named then."""
        if format not in (None, *_FORMATS, "saved-model"):
            raise TropismError(f"There is no format={format!r}. {suggest(format, _FORMATS)}")
        saver = _as_dict(kwargs.get("saver")) or {}
        if (directory := directory or saver.get("directory")) is None:
            raise TropismError("Agent.load needs a directory.")
        name = filename or saver.get("filename") or "agent"
        file, saved = saving.find(Path(directory).expanduser(), name)
        kind, given = specified(kwargs.pop("agent", None), "agent", kwargs)
        given = {**saved["arguments"], **_taken_from(environment), **given}
        loaded = Agent(
            getattr(kind, "_key", kind) or saved["agent"], given, saving.weights_of(file)
        )
        loaded.timesteps, loaded.episodes, loaded.updates = saved["counts"]
        loaded._interface.masked.update(saved["masked"])
        if isinstance(loaded._player, Episodic):
            traces.load_batch(saving.batch_of(file), loaded._player)
        if loaded._saver is not None:
            loaded._saver.last = getattr(loaded, loaded._saver.unit)
            loaded._saver.held = loaded._counts
        return loaded

    def __init__(self, kind: Any, arguments: Mapping[str, Any], weights: Path | None = None):
        kind = kind.lower() if isinstance(kind, str) else kind
        self._kind: Any = kind
        if kind in (None, "tensorforce", "default"):
            instead = (
                "Name the nearest agent, such as agent='ppo', or write a tropism.extend.Algorithm"
            )
            raise refusal("the general agent 'tensorforce'", instead)
        if not callable(kind) and kind not in (known := [*AGENTS, "random", "constant"]):
            raise TropismError(f"There is no agent {kind!r}. {suggest(kind, known)}")
        given = Arguments(f"The agent {getattr(kind, '__name__', kind)}", arguments)
        config = Arguments("config", given.take("config", None) or {})
        masking = config.take("enable_int_action_masking", True)
        self._interface = Interface(given.take("states"), given.take("actions"), masking=masking)
        specs = {"states": self._interface.states, "actions": self._interface.actions}
        self._arguments = {**arguments, **{name: x.to_json() for name, x in specs.items()}}
        self.states_spec, self.actions_spec = (self._arguments[name] for name in specs)
        self.max_episode_timesteps = given.take("max_episode_timesteps", None)
        lanes = read_count("parallel_interactions", given.take("parallel_interactions", 1))
        self.parallel_interactions, self._name = lanes, config.take("name", "agent")
        self._plan: Translation | None = None
        if kind in AGENTS:
            translator = Translator(given, self._interface, self.max_episode_timesteps, lanes)
            self._plan = translator.translate(kind)
        values = given.take("action_values", None) if kind == "constant" else None
        names = "saver", "summarizer", "recorder"
        extras = {name: _as_dict(given.take(name, None)) for name in names}
        given.finish()
        self._player = self._make_player(config, values, weights)
        self.native = self._player.native
        self._open(*(None if x is None else Arguments(name, x) for name, x in extras.items()))
        fresh = self._saver if weights is None else None
        if fresh and saving.versions(fresh.folder, fresh.name):
            raise TropismError(
                f"The saver's directory {fresh.folder} holds checkpoints. Go on from them "
                "with Agent.load, or choose another directory."
            )
        self.timesteps = self.episodes = self.updates = 0
        self._lanes = [Episode() for _ in range(lanes)]
        self._counted = self.native.updates if self.native else 0

    def _make_player(self, config: Arguments, values: Any, weights: Path | None) -> Player:
        seed, device = config.take("seed", None), config.take("device", None)
        for name in _WITHOUT_EFFECT:
            config.take(name, None)
        config.refuse("always_apply_exploration", "Act with deterministic=False", False)
        config.refuse("always_apply_variable_noise", "Act with deterministic=False", False)
        config.finish()
        if seed is not None:  # As Tensorforce does, whose environments draw from these.
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
        seed = secrets.randbits(31) if seed is None else seed
        interface, plan = self._interface, self._plan
        if plan is None:
            return Player(interface, unlearning(self._kind, interface, values, seed))
        spaces = interface.states.space, interface.actions.space
        envs = plan.batch_episodes or self.parallel_interactions
        device = device and str(device).strip("/").removeprefix("device:")
        if weights is None:
            native = tropism.Agent(stretched(plan), *spaces, seed=seed, envs=envs, device=device)
        else:
            native = tropism.load(weights, algorithm=stretched(plan))
            if (native.observation_space, native.action_space) != spaces:
                raise TropismError(f"{weights} was trained with other states or actions.")
            native.envs = envs
        if plan.batch_episodes is None:
            return Learning(interface, native, seed)
        return Episodic(interface, native, seed, plan)

    def _open(self, *given: Arguments | None) -> None:
        saver, summarizer, recorder = given
        self._saver = None if saver is None else saving.Saver(saver, self._name)
        self._recorder = None if recorder is None else traces.Recorder(recorder, self._interface)
        self._summarizer = None if summarizer is None else saving.Summarizer(summarizer)

    def __str__(self) -> str:
        """As Python for native settings."""
        return f"<Agent {self._kind!r}>" if self._plan is None else as_source(self._plan.algorithm)

    @property
    def _counts(self) -> list[int]:
        return [self.timesteps, self.episodes, self.updates]

    def initialize(self) -> None:
        """Tensorforce needs this call after a class has made an agent. Here it is ready at once."""

    def get_specification(self) -> dict[str, Any]:
        return {"agent": self._kind, **self._arguments}

    spec = property(get_specification)

    def restore(
        self, directory: Folder | None = None, filename: str | None = None, format: Any = None
    ) -> None:
        """As `load`, in place."""
        loaded = self.load(directory, filename, format, **self.spec)
        if self._summarizer is not None:
            self._summarizer.close()
        vars(self).update(vars(loaded))

    def get_architecture(self) -> str:
        return "" if self._plan is None else as_source(self._plan.algorithm.network)

    def tracked_tensors(self) -> dict[str, Any]:
        raise refusal("tracked_tensors", "Use tropism.appraise(agent.native, states)")

    def initial_internals(self) -> dict[str, Any]:
        carry = self._player.initial_carry()
        return {"carry": carry} if carry.size else {}

    def act(
        self,
        states: Any,
        internals: Any = None,
        parallel: Any = 0,
        independent: bool = False,
        deterministic: bool = True,
    ) -> Any:
        """The actions, and with `internals` the next ones too. All may be batches."""
        spec = self._interface.actions
        rows = (batch := self._interface.states.rows(states)) or [
            self._interface.states.flat(states)
        ]
        if independent:
            actions, carries = self._act_alone(rows, internals, batch is not None, deterministic)
        elif internals is not None:
            raise TropismError(
                "internals are for independent=True. Otherwise the agent keeps them."
            )
        else:
            actions = list(map(self._act, self._numbers(parallel, len(rows)), rows))
        listed = (
            batch is not None and isinstance(states, Sequence) and isinstance(states[0], Mapping)
        )
        result = actions[0] if batch is None else actions if listed else spec.stacked(actions)
        if internals is None:
            return result
        later = [{"carry": carry} if carry.size else {} for carry in carries]
        if batch is not None and isinstance(internals, Mapping):
            return result, {name: np.stack(carries) for name in later[0]}
        return result, later[0] if batch is None else later

    def _act_alone(
        self, rows: list[Flat], internals: Any, batched: bool, deterministic: bool
    ) -> tuple[list[Any], list[Any]]:
        carries: Any = [self._player.initial_carry()] * len(rows)
        if carries[0].size:
            try:
                listed = not isinstance(internals, Mapping)
                carries = [x["carry"] for x in internals] if listed else internals["carry"]
            except (KeyError, TypeError):
                raise TropismError(
                    "The agent has a memory, so it needs internals: those of initial_internals(), "
                    "and then those that act returned."
                ) from None
            carries = carries if batched else [carries]
        pairs = [self._player.alone(*x, deterministic) for x in zip(rows, carries, strict=True)]
        return [self._interface.actions.typed(x) for x, _ in pairs], [x for _, x in pairs]

    def _numbers(self, parallel: Any, count: int) -> list[int]:
        lanes = [parallel] if type(parallel) is int else np.atleast_1d(parallel).tolist()
        if len(set(lanes)) != count or not set(lanes) <= set(range(self.parallel_interactions)):
            raise TropismError(
                f"parallel must be {count} different number(s) below parallel_interactions="
                f"{self.parallel_interactions}, got {parallel!r}. Or is the shape of a state wrong?"
            )
        return lanes

    def _act(self, lane: int, states: Flat) -> Any:
        episode = self._lanes[lane]
        if len(episode.actions) > len(episode.rewards):
            raise TropismError("act was called twice. Call observe, or act with independent=True.")
        states = {name: np.array(x) for name, x in states.items()}
        action = self._interface.actions.typed(self._player.act(lane, episode, states))
        episode.states.append(states)
        episode.actions.append(self._interface.actions.typed(action))
        self.timesteps += 1
        return action

    def observe(self, reward: Any = 0.0, terminal: Any = False, parallel: Any = 0) -> int:
        """It returns the number of updates since the last call. All may be batches."""
        before, sizes = (
            self.updates,
            {np.size(x) for x in (reward, terminal, parallel) if np.ndim(x)},
        )
        if len(sizes) > 1:
            raise TropismError("observe needs as many rewards as terminals and parallel numbers.")
        count = max(sizes, default=1)
        lanes = self._numbers(
            range(count) if count > 1 and not np.any(parallel) else parallel, count
        )
        rewards, terminals = (
            np.ravel(x).tolist() * (count // np.size(x)) for x in (reward, terminal)
        )
        for step in zip(lanes, rewards, terminals, strict=True):
            self._observe(*step)
        return self.updates - before

    def _observe(self, lane: int, reward: Any, terminal: Any, final: Flat | None = None) -> None:
        episode, end = self._lanes[lane], traces.read_terminal(terminal)
        if len(episode.actions) == len(episode.rewards):
            raise TropismError("observe was called with no action pending. Call act first.")
        if (earned := read_number("reward", reward)) is None:
            raise TropismError("reward must be a finite number, got None.")
        if not end and len(episode.actions) >= (self.max_episode_timesteps or math.inf):
            raise TropismError(
                f"The episode has max_episode_timesteps={self.max_episode_timesteps} steps, and no "
                "terminal. Give 2 there, as an environment from Environment.create does."
            )
        episode.rewards.append(self._clipped(earned))
        if end:
            episode.terminal, episode.final = end, final
            self._lanes[lane], self.episodes = Episode(), self.episodes + 1
            self._player.ended(lane, episode)
            if self._recorder is not None:
                self._recorder.add(episode, self.episodes)
        self._keep_up(episode if end else None)

    def _clipped(self, reward: float) -> float:
        low, high = self._plan.reward_range if self._plan else (reward, reward)
        return min(max(reward, low), high)

    def _keep_up(self, ended: Episode | None = None) -> None:
        if self.native is not None:
            self.updates += self.native.updates - self._counted
            self._counted = self.native.updates
        if self._summarizer is not None and ended is not None:
            own = {"episode-return": sum(ended.rewards), "episode-length": len(ended.rewards)}
            self._summarizer.add(own | (self.native.metrics if self.native else {}), self.timesteps)
        if self._saver is not None and self._saver.due(getattr(self, self._saver.unit)):
            self._checkpoint(self._saver)

    def _checkpoint(self, saver: saving.Saver) -> None:
        self._write(saver.folder, saver.name, saver.unit, by_saver=True)
        saver.saved(getattr(self, saver.unit))
        saver.held = self._counts

    def reset(self) -> None:
        """Abandon the episodes in progress."""
        for lane, episode in enumerate(self._lanes):
            if episode.states:
                self._player.ended(lane, episode)
                self._lanes[lane] = Episode()

    def experience(
        self, states: Any, actions: Any, terminal: Any, reward: Any, internals: Any = None
    ) -> None:
        """Hand over whole episodes. Any `internals` are worked out again from the states."""
        episodes = traces.split(self._interface, states, actions, terminal, reward)
        self._player.experience(self._ready(episodes, "experience"))
        self.timesteps += len(reward)
        self.episodes += len(episodes)

    def _ready(self, episodes: list[Episode], method: str) -> list[Episode]:
        if any(episode.states for episode in self._lanes):
            raise TropismError(f"{method} was called amid an episode. End it, or call reset.")
        for episode in episodes:
            episode.rewards = list(map(self._clipped, episode.rewards))
        return episodes

    def update(self) -> None:
        self._player.update()
        self._keep_up()

    def pretrain(
        self,
        directory: Folder,
        num_iterations: int,
        num_traces: int = 1,
        num_updates: int = 1,
        extension: str = ".npz",
    ) -> None:
        """Imitate all the recorder's traces in the directory."""
        if not isinstance(self._player, Learning):
            raise TropismError("This agent does not learn.")
        episodes = traces.read(self._interface, Path(directory).expanduser(), extension)
        given = self._player.all_native(self._ready(episodes, "pretrain"))
        approximated("pretrain", "it is tropism.imitate on all traces, whatever the counts given")
        tropism.imitate(self.native, given, progress=False)
        self._keep_up()

    def save(
        self,
        directory: Folder,
        filename: str | None = None,
        format: str = "checkpoint",
        append: str | None = None,
    ) -> str:
        """Write a native agent's file and a description beside it, and return the former's path."""
        if format == "saved-model":
            raise refusal("format='saved-model'", saving.RETRAIN.partition(". ")[2])
        if format not in _FORMATS or append not in (None, *saving.UNITS):
            raise TropismError(f"There is no format={format!r} with append={append!r}.")
        if format != "checkpoint":
            approximated("format", "the agent is saved as safetensors, for Agent.load")
        return self._write(Path(directory).expanduser(), filename or self._name, append)

    def _write(self, folder: Path, name: str, unit: str | None, by_saver: bool = False) -> str:
        if callable(self._kind):
            raise TropismError("An agent that is a function cannot be saved.")
        file = folder / (f"{name}-{getattr(self, unit)}.json" if unit else f"{name}.json")
        if isinstance(self._player, Episodic):
            traces.save_batch(saving.batch_of(file), self._player)
        if self.native is not None:
            with warnings.catch_warnings(action="ignore", category=TropismWarning):
                self.native.save(saving.weights_of(file), replay=True)
        facts = {"agent": self._kind, "arguments": self._arguments, "by_saver": by_saver}
        facts |= {"name": name, "counts": self._counts, "masked": sorted(self._interface.masked)}
        saving.describe(file, facts)
        return str(saving.weights_of(file) if self.native else file)

    def close(self) -> None:
        """Write what the saver, the recorder and the summarizer still hold."""
        if self._saver is not None and self._saver.held != self._counts:
            self._checkpoint(self._saver)
        if self._recorder is not None:
            self._recorder.flush()
        if self._summarizer is not None:
            self._summarizer.close()
        self._saver = self._summarizer = None


def _taken_from(environment: Any) -> dict[str, Any]:
    if environment is None:
        return {}
    if not hasattr(environment, "execute"):
        raise TropismError(f"environment must come from Environment.create, got {environment!r}.")
    found = {"states": environment.states(), "actions": environment.actions()}
    if (longest := environment.max_episode_timesteps()) is not None:
        found["max_episode_timesteps"] = longest
    return found | ({"parallel_interactions": n} if (n := environment.num_actors()) > 1 else {})


def _as_dict(given: Any) -> Any:
    return {"directory": given} if isinstance(given, str | os.PathLike) else given
