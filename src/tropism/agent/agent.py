"""The agent as users hold it, and their own act and observe loop."""

import contextlib
import math
import os
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium

from tropism.agent import saving
from tropism.agent.checkpointer import Checkpointer, read_best
from tropism.agent.collector import Collector, EnvShard
from tropism.agent.learner import Learner
from tropism.agent.offline import OfflineQueue
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection, version
from tropism.algorithms import Algorithm
from tropism.data.episodes import read_episodes
from tropism.explain.conditions import Names
from tropism.explain.rules import Explanation, Rules, rules_of
from tropism.metrics.accumulator import ROW_STEPS, MetricsAccumulator, MetricsRow
from tropism.policy.policy import Policy
from tropism.spaces.space import ActionSpace, Problem, Space
from tropism.spaces.validation import TimeStep
from tropism.storage.datasets import open_episodes
from tropism.storage.runs import RunFolder
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count, read_number

Info = Mapping[str, Any] | None


class Agent:
    """An algorithm, and what it has learned about one problem.

    `train` makes one. To drive the simulator yourself, make one here and alternate `act` and
    `observe`; the agent updates itself whenever it has a whole rollout.

    Args:
        algorithm: Settings, such as `PPO()`.
        observation_space: A Gymnasium space.
        action_space: A Gymnasium space.
        seed: The same seed and the same experience give the same agent.
        envs: The number of simulators in your own loop. They may finish their steps in any order.
        out: A run folder, to which the agent saves itself now and then. If it holds a run, the
            agent goes on from there. End with `close`, or use the agent in a `with` block.
            Otherwise it takes its last checkpoint when it is dropped, or the interpreter exits.
        checkpoint_seconds: As for `train`.
        device: As for `train`.
    """

    _metrics: MetricsRow
    _checkpointer: Checkpointer | None
    _selection: Selection | None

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
    ) -> None:
        envs = read_count("envs", envs)
        problem = Problem(Space(observation_space), ActionSpace(action_space), envs)
        learner = Learner(require_settings(algorithm), problem, read_count("seed", seed, minimum=0))
        learner.prefer(device)
        seconds = read_number("checkpoint_seconds", checkpoint_seconds, 0)
        run = None if out is None else RunFolder(Path(out).expanduser())
        if run is None or not run.exists:
            learner.state = learner.initial_state()
        self._hold(learner, envs)
        if run is not None:
            with contextlib.ExitStack() as stack:
                checkpointer = stack.enter_context(Checkpointer(run, seconds))
                if run.exists:
                    self._continue(checkpointer, envs, device)
                else:
                    checkpointer.create(learner, {"env": None, "steps": None, "envs": envs})
                stack.pop_all()
            self._checkpointer = checkpointer
            self._finalizer = weakref.finalize(self, _close_abandoned, vars(self), os.getpid())

    def _hold(self, learner: Learner, envs: int, progress: ResumeState | None = None) -> Self:
        self._learner = learner
        self._selection = Selection.restore(learner, progress or {})
        self._longest: int = (progress or {}).get("longest_episode", 0)
        self._envs = envs
        self._collector: Collector | None = None
        self._offline_queue = OfflineQueue(learner)
        self._waiting: set[int] = set()
        self._metrics = {}
        self._checkpointer = None
        return self

    def _continue(self, checkpointer: Checkpointer, envs: int, device: str | None) -> None:
        """The simulators start afresh, so the saved episodes end as truncated."""
        learner, progress = checkpointer.read(self._learner.requested)
        learner.problem.require_spaces(self.observation_space, self.action_space)
        learner.prefer(device)
        self._hold(learner, learner.problem.envs, progress)
        collector = self._own_loop(0)
        if collector.restore(progress):
            for env_index in range(self._envs):
                collector.cut(env_index)
        self._metrics = checkpointer.reopen(learner, progress)
        settings = {**saving.describe(learner), "settings_apply": True}
        checkpointer.run.write_description({**checkpointer.run.describe(), **settings})
        if envs != self._envs:
            self._checkpointer = checkpointer
            self.envs = envs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """With `out`, take a last checkpoint and let go of the folder. The agent stays usable."""
        if self._checkpointer is not None:
            self._finalizer.detach()
            with self._checkpointer:
                try:
                    self._checkpoint()
                finally:
                    self._checkpointer = None
        self._learner.warn_of_outliers()

    def _checkpoint(self) -> None:
        assert self._checkpointer is not None
        progress = self._collector.progress() if self._collector else {}
        self._checkpointer.checkpoint(self._learner, {**progress, **self._progress()})

    def _progress(self) -> ResumeState:
        """Return what a file holds of the agent beside its learner. `holding` reads it."""
        selected = self.selection.progress(self._learner) if self.selection else {}
        return {**selected, "longest_episode": self._longest}

    def __repr__(self) -> str:
        text = f"{type(self.algorithm).__name__} after {self.steps:,} steps"
        if self._selected is not self._learner:
            text += f", with the best policy, of step {self._selected.steps:,}"
        return f"<Agent: {text}>"

    @property
    def selection(self) -> Selection | None:
        """Which policy of its last run the agent uses: its `steps`, and the `reason`.

        It is None if no run has selected one, or if the agent has learned since.
        """
        if self._selection is not None and self._selection.made_for != version(self._learner):
            self._selection = None
        return self._selection

    @property
    def _selected(self) -> Learner:
        """The state whose policy the agent uses. It is for reading, and may have no replay."""
        return (self.selection and self.selection.earlier) or self._learner

    @property
    def algorithm(self) -> Algorithm:
        """The settings in use, with defaults resolved and schedules bound."""
        return self._learner.algorithm

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return self._learner.problem.observations.gymnasium

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self._learner.problem.actions.gymnasium

    @property
    def steps(self) -> int:
        """Environment steps so far, summed over all environments."""
        return self._learner.steps

    @property
    def updates(self) -> int:
        """Updates applied so far."""
        return self._learner.updates

    @property
    def metrics(self) -> MetricsRow:
        """The latest row of metrics, as docs/metrics.md lists them. Empty before the first."""
        return dict(self._metrics)

    @property
    def envs(self) -> int:
        """The number of simulators in your own loop. Setting it cuts their episodes."""
        return self._envs

    @envs.setter
    def envs(self, envs: int) -> None:
        envs = read_count("envs", envs)
        self._leave_own_loop()
        self._envs = envs

    def act(self, observation: Any, info: Info = None, *, mask: Any = None, env: int = 0) -> Any:
        """An exploring action for simulator `env`. Follow it with `observe`.

        The action mask is `mask`, or else `observation["action_mask"]`, or else
        `info["action_mask"]`.
        """
        collector = self._own_loop(env)
        if env in self._waiting:
            raise TropismError(
                f"act was called twice for environment {env}. Call observe after each step, or "
                "abort_episode if the step failed."
            )
        reading = collector.read(env, TimeStep(observation, info, mask))
        collector.amend(env, reading)
        if collector.filled[env] == collector.length:  # It has outrun the other simulators.
            self._flush()
        collector.show(env, reading)
        (action,) = collector.act(slice(env, env + 1))
        self._waiting.add(env)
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
        collector = self._own_loop(env)
        if env not in self._waiting:
            raise TropismError(
                f"observe was called for environment {env} with no action pending. Call act before "
                "each step. After a simulator fault, call abort_episode, reset, and act again."
            )
        step = TimeStep(observation, info, mask, reward, terminated, truncated)
        collector.record(env, step, acts_next=False)
        self._waiting.remove(env)
        if min(collector.filled) == collector.length:
            self._flush()
        self._checkpoint_if_due()

    def _checkpoint_if_due(self) -> None:
        if self._checkpointer is not None and self._checkpointer.due:
            self._checkpoint()

    def abort_episode(self, *, env: int = 0) -> None:
        """Drop the pending action, if any, and cut the episode as a time limit would."""
        self._own_loop(env).cut(env)
        self._waiting.discard(env)

    def experience(self, episodes: Any) -> None:
        """Hand over episodes that the agent did not act, for `update` to learn from.

        They are as for `imitate`, with rewards, and count as the agent's steps. An algorithm with a
        replay stores them there. Episodes in your own loop are cut, as a time limit would cut them.
        """
        self._require_no_pending_action("experience")
        learner = self._learner
        needs = {"scaled": learner.algorithm.scale_actions, "masked": learner.masked}
        recording = read_episodes(learner.problem, open_episodes(episodes), **needs)  # type: ignore[arg-type]
        self._end_own_loop()
        self._offline_queue.add(recording)

    def update(self, *, gradient_steps: int | None = None) -> None:
        """Learn now from the steps observed or handed over since the last update, however few.

        An algorithm with a replay takes the gradient steps that they have earned, or if nothing is
        new and it has begun to learn, those of one update. `gradient_steps` sets their number.
        """
        learner, accumulator = self._learner, MetricsAccumulator()
        if gradient_steps is not None:
            gradient_steps = read_count("gradient_steps", gradient_steps)
            if not learner.algorithm.uses_replay:
                raise TropismError(
                    f"{type(learner.algorithm).__name__} takes no gradient_steps, because its "
                    "settings, such as epochs, fix how much an update learns. Leave it out."
                )
        idle = not self._flush() and self.updates > 0
        if learner.algorithm.uses_replay:
            self._offline_queue.rehearse(gradient_steps, int(idle), accumulator)
        elif self._offline_queue.waiting:
            self._require_no_pending_action("update")
            self._end_own_loop()
            self._offline_queue.learn_waiting(accumulator)
        if accumulator.updates:
            self._show(accumulator, log=True)
            self._checkpoint_if_due()

    def _require_no_pending_action(self, method: str) -> None:
        if self._waiting:
            raise TropismError(
                f"{method} was called with an action pending for environment {min(self._waiting)}. "
                "Call observe first, or abort_episode."
            )

    def _flush(self) -> bool:
        """Learn from the steps of the user's own loop, and say whether there were any."""
        if self._collector is None or not any(self._collector.filled):
            return False
        self._collector.flush()
        self._report(ROW_STEPS)
        return True

    def _report(self, least: int) -> None:
        """Show the row of metrics so far, and end it if it covers at least these steps."""
        if self._collector is not None and (accumulator := self._collector.accumulator).steps:
            if accumulator.steps >= least:
                self._collector.take_accumulator()
            self._show(accumulator, log=accumulator.steps >= least)

    def _show(self, accumulator: MetricsAccumulator, *, log: bool) -> None:
        self._longest = max(self._longest, accumulator.longest)
        seconds = {"seconds": self._checkpointer.elapsed} if self._checkpointer else {}
        self._metrics = {
            "steps": self.steps,
            "updates": self.updates,
            **seconds,
            **accumulator.row(),
        }
        if log and self._checkpointer is not None:
            self._checkpointer.log(self._metrics)

    def policy(self, *, deterministic: bool = True, seed: int = 0, last: bool = False) -> Policy:
        """A frozen copy of the policy. With `deterministic=False` it samples, seeded by `seed`.

        It is the policy that `selection` names. `last=True` gives the one that training ended with.
        """
        self._warn_if_untrained()
        noise_seed = None if deterministic else read_count("seed", seed, minimum=0)
        learner = self._learner if last else self._selected
        policy = Policy(learner.actor, self._learner.masked, noise_seed)
        vars(policy)["longest_episode"] = self._longest  # `evaluate` lets episodes last as long.
        return policy

    def rules(self, names: Names = None) -> Rules:
        """If the policy is a tree, its rules, to print or to draw.

        `names` lists the elements of a flat observation. Or it maps the names of fields and of
        action parts to a new name, or to a list for their elements, or for a choice's options.
        """
        return rules_of(self._selected.actor, self._learner.masked, names)

    def explain(self, observation: Any, info: Info = None, *, mask: Any = None) -> Explanation:
        """If the policy is a tree, the path behind its action. `Rules.explain` has your names."""
        return self.rules().explain(observation, info, mask=mask)

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write the agent to one file, atomically. `load` reads it, ready to act or to train on.

        With `replay`, the file also holds the experience that the algorithm has kept.
        """
        self._warn_if_untrained()
        saving.save(self._learner, Path(path).expanduser(), self._progress(), replay=replay)

    def _own_loop(self, env: int) -> Collector:
        if not hasattr(env, "__index__") or not 0 <= env < self._envs:
            raise TropismError(
                f"env must be from 0 to {self._envs - 1}, got {env!r}. "
                "For more simulators, make the Agent with envs=N, or set agent.envs."
            )
        if self._collector is None:
            self._learner.prepare_for_host(self._envs)
            # A simulator may wait for its step while another finishes a rollout.
            share = EnvShard(stale=self._envs > 1)
            self._collector = Collector(self._learner, self._envs, share, together=False)
        return self._collector

    def _end_own_loop(self) -> None:
        """Learn from what the user's loop has gathered, and end its episodes."""
        self._flush()
        self._report(1)
        self._collector = None
        self._waiting.clear()

    def _leave_own_loop(self) -> None:
        """Episodes that wait for an update get it now, for the policy is about to move on."""
        self._end_own_loop()
        self._offline_queue.learn_waiting(MetricsAccumulator())

    def _warn_if_untrained(self) -> None:
        if self._offline_queue.waiting:
            message = "The agent has yet to learn from the episodes it was given. Call update."
            warnings.warn(message, TropismWarning, stacklevel=3)
        elif self.steps and not self.updates:
            rollout = math.prod(self._learner.rollout_shape)
            warnings.warn(
                f"The agent has learned nothing yet: it has taken {self.steps} steps, and updates "
                f"after every {rollout}, once any warm-up is over. VPG also waits for whole "
                "episodes. Take more steps, or after experience call update.",
                TropismWarning,
                stacklevel=3,
            )


def require_settings(algorithm: Any) -> Algorithm:
    if not isinstance(algorithm, Algorithm):
        raise TropismError(f"algorithm must be settings, such as tropism.PPO(), got {algorithm!r}.")
    return algorithm


def load(path: str | os.PathLike[str], *, algorithm: Algorithm | None = None) -> Agent:
    """The agent in a file that `Agent.save` wrote, or the one in a run folder.

    It uses the policy that its run selected, and trains on from the last state.

    Files hold no code. If the agent used your own module, optimiser or algorithm, pass its settings
    again as `algorithm`; they are checked against the names and shapes of the saved arrays.
    """
    settings = None if algorithm is None else require_settings(algorithm)
    path = Path(path).expanduser()
    agent = holding(*saving.read(path, settings))
    if path.is_dir() and (best := read_best(RunFolder(path), agent._learner)):
        kept, about = best
        if about["at"] > agent.steps:  # The run was killed after it had written this.
            agent._selection = Selection.of(kept, agent._learner, about["reason"])
    return agent


def holding(learner: Learner, progress: ResumeState | None = None) -> Agent:
    return Agent.__new__(Agent)._hold(learner, 1, progress)


def _close_abandoned(attributes: dict[str, Any], process: int) -> None:
    """Close an agent that was dropped, or is still open at exit. A forked child leaves it alone."""
    agent = Agent.__new__(Agent)
    agent.__dict__ = attributes
    if (
        os.getpid() == process
        and agent._checkpointer is not None
        and agent._checkpointer.run.exists
    ):
        agent.close()
