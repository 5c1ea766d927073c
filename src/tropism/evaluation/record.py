"""`record`: episodes of an agent or of any controller, to learn from later."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent.agent import Agent, core_of
from tropism.envs import env_spec
from tropism.envs.factory import as_host_envs, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import Controller, EpisodeRunner, as_policy, step_limit
from tropism.nn.network import Network
from tropism.policy.policy import Policy, problem_of
from tropism.spaces.masks import require_legal, to_user_mask
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.validation import TimeStep, readable_fields
from tropism.storage.datasets import DatasetWriter
from tropism.utils.errors import TropismError, warn
from tropism.utils.parsing import read_count
from tropism.utils.signals import uninterrupted


def record(
    policy: Agent | Callable[..., Any],
    env: Any,
    *,
    episodes: int,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    missing: Mapping[str, float | None] | None = None,
    ignore: tuple[str, ...] | None = None,
    network: Network | None = None,
) -> list[dict[str, Any]]:
    """Run whole episodes, and return them for `imitate` or `Agent.experience`.

    Each is a dict of n + 1 `observations`, n `actions`, n `rewards`, whether it `terminated`, and
    n + 1 `masks` if there were any. One truncated at `max_steps` also has the key `unfinished`.

    Args:
        policy: An agent, a policy or any function, as for `evaluate`.
        env: As for `train`.
        episodes: How many episodes to run.
        out: A new folder, for a Minari data set. Each episode is stored as soon as it ends.
        seed: Selects the episodes, which are those that `evaluate` runs.
        max_steps: An episode still running after this many steps is truncated, with a warning.
            The default is as for `evaluate`.
        env_kwargs: Arguments for making the environment.
        missing: The codes for missing values, as in `Network`. By default, those of the policy.
        ignore: The fields to leave out, as in `Network`. By default, those that the policy ignores.
        network: Declares any pointers and pairs, as for training. By default, the policy's do.
    """
    count = read_count("episodes", episodes)
    max_steps = None if max_steps is None else read_count("max_steps", max_steps)
    seed, controller = read_count("seed", seed, minimum=0), as_policy(policy, "policy")
    recorded: list[dict[str, Any]] = []
    if network is None:
        own = problem_of(controller).reading if isinstance(controller, Policy) else {}
        if isinstance(policy, Agent):  # What only its critic reads is recorded too.
            own = core_of(policy).learner.problem.reading
        network = Network(**own)
    given = {"missing": missing, "ignore": ignore}
    network = network.replace(**{name: x for name, x in given.items() if x is not None})
    description = {} if out is None else env_spec.describe(env, env_kwargs)
    with open_envs(env, None, 1, env_kwargs) as opened:
        max_steps = max_steps or step_limit(opened, getattr(controller, "longest_episode", 0))
        recorder = Recorder(controller, as_host_envs(opened), max_steps, seed, network)
        writer = None
        if out is not None:
            writer = DatasetWriter(Path(out).expanduser(), recorder.problem, description)
        try:
            for env_index, episode in recorder.episodes(count):
                with uninterrupted():
                    log = recorder.episode_log(env_index)
                    if writer is not None:
                        writer.add(log)
                    recorded.append(log if episode.ended else {**log, "unfinished": True})
        except BaseException as error:
            if recorded and out is not None:
                error.add_note(f"The first {len(recorded)} episodes are in {out}.")
            raise
        finally:
            if writer is not None:
                writer.close()
    if unfinished := sum("unfinished" in log for log in recorded):
        message = (
            f"{unfinished} of {count} episodes had not ended after {max_steps} steps, and were "
            "truncated there. Raise max_steps to let them finish."
        )
        warn(message, stacklevel=2)
    return recorded


class Recorder(EpisodeRunner):
    """Records episodes. It checks each value at once, to waste no simulator time on bad data."""

    def __init__(
        self, controller: Controller, envs: HostEnvs, max_steps: int, seed: int, network: Network
    ) -> None:
        super().__init__(controller, envs, max_steps, seed)
        self.problem = network.read(Problem.of(envs, ignore=network.ignore))
        self._masked: set[str] = set()
        self._logs: list[dict[str, Any]] = [{} for _ in range(envs.size)]
        self._fields: list[list[Any]] = [[] for _ in range(envs.size)]
        """Each environment's latest observation, in its stored form."""
        self._episode_numbers = [0] * envs.size
        self._num_started = 0

    def started(self, env_index: int, step: TimeStep) -> None:
        if not self.current[env_index].ended:
            names = "observations", "actions", "rewards", "masks"
            self._logs[env_index] = {name: [] for name in names}
            self._episode_numbers[env_index] = self._num_started
            self._num_started += 1
            self._record_observation(env_index, step)
        super().started(env_index, step)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        if not self.current[env_index].ended:
            self._record_observation(env_index, step)
            self._logs[env_index]["rewards"].append(step.reward)
            self._logs[env_index]["terminated"] = step.terminated
        super().stepped(env_index, step)

    def _record_observation(self, env_index: int, step: TimeStep) -> None:
        log, observation = self._logs[env_index], step.observation
        space, before = self.problem.observations, self._fields[env_index]
        try:
            step.check()
            checked = step.read(self.problem, self._masked, before)
            if step.terminated:
                earlier = log["observations"][-1]
                observation = _repair_terminal(space, observation, earlier)
        except TropismError as error:
            raise self._locate_error(error, env_index, len(log["observations"])) from None
        self._fields[env_index] = [np.array(x) for x in checked.fields]
        self._masked.update(checked.masked)
        log["observations"].append(_copy_value(space, observation))
        legal = np.ones(self.problem.actions.mask_size, bool)
        log["masks"].append(legal if checked.mask is None else legal & checked.mask)

    def choose_action(self, env_index: int, step: TimeStep) -> Any:
        action, log = super().choose_action(env_index, step), self._logs[env_index]
        if not self.current[env_index].ended:
            actions = self.problem.actions
            try:
                require_legal(actions, actions.to_vector(action, False), log["masks"][-1])
            except TropismError as error:
                raise self._locate_error(error, env_index, len(log["actions"])) from None
            log["actions"].append(_copy_value(actions, action))
        return action

    def _locate_error(self, error: TropismError, env_index: int, step: int) -> TropismError:
        number = self._episode_numbers[env_index]
        return TropismError(f"In episode {number}, at step {step}: {error}")

    def episode_log(self, env_index: int) -> dict[str, Any]:
        log, actions = dict(self._logs[env_index]), self.problem.actions
        log["actions"] = log["actions"][: len(log["rewards"])]  # The last may not have been taken.
        masks = [to_user_mask(actions, flags, self._masked) for flags in log.pop("masks")]
        return {**log, "masks": masks} if self._masked else log


def _repair_terminal(space: Space, value: Any, earlier: Any) -> Any:
    """Return a terminal observation, with its earlier value for each field that is unreadable."""
    if not (readable := readable_fields(space, value)):
        return earlier
    parts = zip(space.leaves, space.split(earlier), space.split(value), strict=True)
    return space.join(new if leaf.stored_names[0] in readable else old for leaf, old, new in parts)


def _copy_value(space: Space, value: Any) -> Any:
    """Return a copy of a checked value, as a member of its space."""
    parts = zip(space.leaves, space.split(value), strict=True)
    return space.join(leaf.copy_value(x) for leaf, x in parts)
