"""The public `Agent` class, with its act and observe loop."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium

from tropism.agent import saving
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.core import AgentCore
from tropism.agent.learner import Learner
from tropism.agent.provenance import with_data
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection
from tropism.algorithms import Algorithm
from tropism.data.episodes import read_episodes
from tropism.explain.conditions import Names
from tropism.explain.rules import Explanation, Rules, actor_rules
from tropism.metrics.accumulator import MetricsAccumulator, MetricsRow
from tropism.policy.policy import Policy
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.validation import TimeStep
from tropism.storage.datasets import open_episodes
from tropism.storage.runs import RunFolder
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count, read_number

Info = Mapping[str, Any] | None


class Agent:
    """An algorithm together with its learned state for one problem.

    `train` returns one. To step the simulator yourself, create one and alternate `act` and
    `observe`; the agent updates whenever a rollout is complete.

    Args:
        algorithm: Settings, such as `PPO()`.
        observation_space: A Gymnasium space.
        action_space: A Gymnasium space.
        seed: The same seed and the same experience give the same agent.
        envs: The number of simulators in your own loop. They may finish their steps in any order.
        out: A run folder, to which checkpoints are written periodically. If it holds a run, the
            agent resumes that run. End with `close`, or use the agent in a `with` block. Otherwise
            the last checkpoint is taken when it is garbage-collected or the interpreter exits.
        checkpoint_seconds: The time between checkpoints, as for `train`.
        device: The device to train on, as for `train`.
        goal_env: For your own loop with goals: an environment, or any object, whose
            `compute_reward` an off-policy algorithm uses to relabel them in hindsight.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        *,
        seed: int = 0,
        envs: int = 1,
        out: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float | None = None,
        device: str | None = None,
        goal_env: Any = None,
    ) -> None:
        envs = read_count("envs", envs)
        observations = Space(observation_space, ignore=require_settings(algorithm).network.ignore)
        problem = Problem(observations, ActionSpace(action_space), envs)
        learner = Learner(algorithm, problem, read_count("seed", seed, minimum=0))
        observations.warn_of_unreadable()
        learner.set_device(device)
        seconds = read_number("checkpoint_seconds", checkpoint_seconds, 0)
        run = None if out is None else RunFolder(Path(out).expanduser())
        if run is None or not run.exists:
            learner.state = learner.initial_state()
        self._core = AgentCore(learner)
        self._core.envs, self._core.goal_env = envs, goal_env
        if run is not None:
            with contextlib.ExitStack() as stack:
                checkpointer = stack.enter_context(Checkpointer(run, seconds))
                if run.exists:
                    self._core = AgentCore.reopen(checkpointer, learner, device, goal_env)
                else:
                    checkpointer.create(learner, {"env": None, "steps": None, "envs": envs})
                self._core.checkpointer = checkpointer
                if envs != self.envs:
                    self.envs = envs
                stack.pop_all()
            weakref.finalize(self, self._core.close_if_abandoned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Take a last checkpoint and unlock the run folder, if any. The agent stays usable."""
        self._core.close()

    def __repr__(self) -> str:
        text = f"{type(self.algorithm).__name__} after {self.steps:,} steps"
        if self._core.selected is not self._core.learner:
            text += f", with the best policy, of step {self._core.selected.steps:,}"
        return f"<Agent: {text}>"

    def _repr_html_(self) -> str:
        return self._core.html()

    @property
    def selection(self) -> Selection | None:
        """The policy that the last run selected: its `steps`, and the `reason`.

        It is None if no run has selected one, or if the agent has learned since.
        """
        return self._core.selection

    @property
    def algorithm(self) -> Algorithm:
        """The settings in use, with defaults resolved and schedules bound."""
        return self._core.learner.algorithm

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return self._core.learner.problem.observations.gymnasium

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self._core.learner.problem.actions.gymnasium

    @property
    def steps(self) -> int:
        """Environment steps so far, summed over all environments."""
        return self._core.learner.steps

    @property
    def updates(self) -> int:
        """Updates applied so far."""
        return self._core.learner.updates

    @property
    def metrics(self) -> MetricsRow:
        """The latest row of metrics, as docs/metrics.md lists them. Empty before the first."""
        return dict(self._core.metrics)

    @property
    def prices(self) -> dict[str, float]:
        """For each of the `limits`, the reward that one more unit of its cost would buy."""
        multipliers, names = self._core.selected.actor.multipliers, self._core.learner.problem.costs
        return dict(zip(names, multipliers.price.tolist(), strict=True)) if multipliers else {}

    @property
    def envs(self) -> int:
        """The number of simulators in your own loop. Setting it truncates their episodes."""
        return self._core.envs

    @envs.setter
    def envs(self, envs: int) -> None:
        envs = read_count("envs", envs)
        self._core.leave_own_loop()
        self._core.envs = envs

    @property
    def goal_env(self) -> Any:
        """The object whose `compute_reward` your own loop uses. Set it again after `load`."""
        return self._core.goal_env

    @goal_env.setter
    def goal_env(self, env: Any) -> None:
        self._core.leave_own_loop()
        self._core.goal_env = env

    def act(self, observation: Any, info: Info = None, *, mask: Any = None, env: int = 0) -> Any:
        """Return an exploratory action for simulator `env`. Follow it with `observe`.

        The action mask is `mask`, or else `observation["action_mask"]`, or else
        `info["action_mask"]`.
        """
        collector = self._core.collector_for(env)
        if env in self._core.pending:
            raise TropismError(
                f"act was called twice for environment {env}. Call observe after each step, or "
                "abort_episode if the step failed."
            )
        checked = collector.check_observation(env, observation, info, mask)
        if checked.mask is not None:
            collector.set_next_mask(env, checked.mask)
        if collector.filled[env] == collector.length:  # It is ahead of the other simulators.
            self._core.flush()
        collector.set_observation(env, checked)
        (action,) = collector.act(slice(env, env + 1))
        self._core.pending.add(env)
        return action

    def observe(
        self,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Info = None,
        *,
        mask: Any = None,
        env: int = 0,
    ) -> None:
        """Report what `env.step` returned, in that order. This may run an update.

        If it raises for a bad value, nothing has changed: call it again, or `abort_episode`.
        """
        collector = self._core.collector_for(env)
        if env not in self._core.pending:
            raise TropismError(
                f"observe was called for environment {env} with no action pending. Call act before "
                "each step. After a simulator fault, call abort_episode, reset, and act again."
            )
        step = TimeStep(observation, info, mask, reward, terminated, truncated)
        collector.record(env, step, acts_next=False)
        self._core.pending.remove(env)
        if min(collector.filled) == collector.length:
            self._core.flush()
        self._core.checkpoint_if_due()

    def abort_episode(self, *, env: int = 0) -> None:
        """Drop the pending action, if any, and truncate the episode as a time limit would."""
        self._core.collector_for(env).truncate(env)
        self._core.pending.discard(env)

    def experience(self, episodes: Any) -> None:
        """Add recorded episodes for `update` to learn from.

        They have the format that `imitate` takes, with rewards, and count towards `steps`. An
        algorithm with a replay stores them there. Episodes in your own loop are truncated.
        """
        self._core.require_alone("recorded episodes")
        self._core.require_no_pending_action("experience")
        problem, masked = self._core.learner.problem, self._core.learner.masked
        scaled = self.algorithm.scale_actions
        batch = read_episodes(problem, open_episodes(episodes), scaled=scaled, masked=masked)
        if not batch.has_costs:
            raise TropismError(
                f"The agent has limits, so the episodes need 'infos' that hold {problem.costs}."
            )
        self._core.end_own_loop()
        self._core.offline_queue.add(batch)
        self._core.data = with_data(self._core.data, "experience", batch)

    def update(self, *, gradient_steps: int | None = None) -> None:
        """Learn now from the steps observed or added since the last update, however few.

        An algorithm with a replay takes gradient steps in proportion to the new steps. If there are
        none and learning has begun, it takes those of one update. `gradient_steps` sets the number.
        """
        core, accumulator = self._core, MetricsAccumulator()
        if gradient_steps is not None:
            gradient_steps = read_count("gradient_steps", gradient_steps)
            if not self.algorithm.uses_replay:
                raise TropismError(
                    f"{type(self.algorithm).__name__} takes no gradient_steps, because its "
                    "settings, such as epochs, fix how much an update learns. Leave it out."
                )
        idle = not core.flush() and self.updates > 0
        if self.algorithm.uses_replay:
            core.offline_queue.learn_from_replay(gradient_steps, int(idle), accumulator)
        elif core.offline_queue.queued:
            core.require_no_pending_action("update")
            core.end_own_loop()
            core.offline_queue.learn_from_queue(accumulator)
        if accumulator.updates:
            core.publish(accumulator, log=True)
            core.checkpoint_if_due()

    def policy(self, *, deterministic: bool = True, seed: int = 0, last: bool = False) -> Policy:
        """Return a frozen copy of the policy. With `deterministic=False` it samples, from `seed`.

        It is the policy that `selection` names. `last=True` gives the one that training ended with.
        """
        self._core.require_one_role()
        self._core.warn_if_untrained()
        noise_seed = None if deterministic else read_count("seed", seed, minimum=0)
        learner = self._core.learner if last else self._core.selected
        policy = learner.policy(noise_seed)
        policy.longest_episode = self._core.longest_episode
        return policy

    def rules(self, names: Names = None) -> Rules:
        """Return the rules of a tree policy, to print or to draw.

        `names` lists the elements of a flat observation. Or it maps the names of fields and of
        action parts to a new name, or to a list of names for their elements or discrete options.
        """
        membership = self._core.learner.problem.membership
        member = None if membership and membership.members > 1 else 0
        actor = self._core.selected.actor.deployed(member)
        return actor_rules(actor, self._core.learner.masked, names)

    def explain(self, observation: Any, info: Info = None, *, mask: Any = None) -> Explanation:
        """Return the path to a tree policy's action. For your own names, use `Rules.explain`."""
        self._core.require_one_role()
        return self.rules().explain(observation, info, mask=mask)

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write the agent to one file, atomically. `load` reads it, ready to act or to train on.

        With `replay`, the file also holds the experience that the algorithm has stored.
        """
        self._core.warn_if_untrained()
        path = Path(path).expanduser()
        saving.save(self._core.learner, path, self._core.resume_state(), replay=replay)


def require_settings(algorithm: Any) -> Algorithm:
    if not isinstance(algorithm, Algorithm):
        raise TropismError(f"algorithm must be settings, such as tropism.PPO(), got {algorithm!r}.")
    return algorithm


def core_of(agent: Agent) -> AgentCore:
    """Return the agent's internal state, for use within Tropism."""
    return agent._core


def agent_from(learner: Learner, resume_state: ResumeState | None = None) -> Agent:
    """Wrap an existing learner as an agent."""
    agent = Agent.__new__(Agent)
    agent._core = AgentCore(learner, resume_state)
    return agent
