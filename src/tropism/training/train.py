"""`train`: train an agent on an environment."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tropism.agent.agent import Agent, core_of, require_settings
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.provenance import Start
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import learners_of
from tropism.algorithms import Algorithm
from tropism.core import devices
from tropism.drivers.worker_group import WorkerConfig
from tropism.envs.factory import allows_one_per_process
from tropism.envs.version import simulator_version
from tropism.evaluation.set_advice import pointer_hint
from tropism.metrics.accumulator import MetricsRow
from tropism.spaces.teams import AgentSpaces
from tropism.storage.runs import RunFolder
from tropism.training.config import RunConfig
from tropism.training.loop import LoopOptions, TrainLoop, describe_task, explain_interrupt
from tropism.training.team import fixed_players, keep_players, prepare_team
from tropism.training.tracking.agents import Tracking
from tropism.training.tracking.target import MlflowOption, read_target
from tropism.utils.errors import TropismError, UndeclaredPair
from tropism.utils.notebook import returning_on_interrupt
from tropism.utils.parsing import read_count

_SEPARATE_COPIES = 4
"""The default number of copies of an environment that needs a process for each."""


def train(
    env: Any,
    algorithm: Algorithm | Agent | Team,
    *,
    steps: int,
    seed: int | None = None,
    envs: int | None = None,
    workers: int = 0,
    cluster: str | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callable[[MetricsRow], bool | None] | None = None,
    progress: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    randomize: Mapping[str, Any] | None = None,
    max_seconds: float | None = None,
    target_return: float | None = None,
    eval_env: Any = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    checkpoint_seconds: float | None = None,
    device: str | None = None,
    overlap: bool = False,
    step_seconds: float | None = None,
    max_restarts: int | None = None,
    groups: Mapping[Any, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    rewards: str | None = None,
    sides: Sequence[Sequence[Any]] | None = None,
    mlflow: MlflowOption = None,
) -> Agent | Team:
    """Train a new `Agent`, or an existing one further, and return it.

    A PettingZoo environment, parallel or turn-based, gives a `Team` instead.

    The agent uses the better of the run's best and last policies, as `agent.selection` says, and
    further training starts from the last. An exception or Ctrl-C has the agent in `error.agent`.
    In a notebook, an interrupt ends training and returns the agent.

    Args:
        env: A Gymnasium id (`"module:Id-v0"` too), an environment, a function that makes one, a
            vector environment, or a compiled environment such as `"tropism/CartPole-v1"`.
        algorithm: Settings such as `PPO()`, or an `Agent` or a `Team` to train for `steps` more.
        steps: Environment steps, summed over all environments and rounded up to a whole rollout.
        seed: For a new agent the default is 0. An existing one continues its random stream.
        envs: How many environments to run. An instance fixes that; otherwise the algorithm chooses.
        workers: The number of processes among which the environments are divided.
        cluster: Where the workers run: by default on this machine, or on `"ray"` or a Ray address.
        out: A folder for metrics, checkpoints and the best policy. Without it no run is kept.
        callback: Is called with each row of metrics. If it returns True, training stops.
        progress: Whether to show progress on standard error, or with a curve in a notebook.
        env_kwargs: Arguments for making the environment.
        randomize: By the name of such an argument, a range `(low, high)` or a list of values to
            draw from for each episode. `action_delay` and `observation_noise` are as in `sweep`.
        max_seconds: Stop after this much wall time, even if steps remain.
        target_return: Stop once 20 or more of the latest episodes, or an evaluation, reach this
            mean return with statistical significance.
        eval_env: Where to evaluate during training. By default a further `env` is made for that.
        eval_every: Steps between evaluations. By default they are made only with `out` or
            `eval_env`, and so rarely that they add about a twentieth to the run.
        eval_episodes: Episodes in each evaluation. With 0 none are run, and the policy is
            selected by the returns of training.
        checkpoint_seconds: Wall time between checkpoints. By default it is a minute, or more if
            they would take over 1% of the time.
        device: Such as `"cpu"`, `"gpu"` or `"gpu:0,1"`. By default a GPU is used if JAX has one,
            except for a small policy with environments on the host.
        overlap: Workers gather the next rollout during an update, with the policy from before it.
        step_seconds: A worker whose step or reset takes longer is replaced. By default 600.
        max_restarts: How many crashed simulators and lost workers to replace. By default 10, and
            3 more for each worker.
        groups: For a team: by the name of a network, the agents that share it. By default these
            are all agents with equal spaces.
        fixed: For a team: by an agent's name, who plays it without learning. That is a function
            as for `evaluate`, a policy, an agent or a team, the path of one, or `"random"`.
        rewards: For a team: whether its rewards are `"shared"`, `"separate"` or `"opposed"`. By
            default a little random play finds that out. Opposed rewards lead to self-play.
        sides: For self-play: lists of the agents that play together. By default these are the
            agents whose returns rise and fall together in that random play.
        mlflow: Send the settings, the metrics and the agent to MLflow. It is True, an experiment's
            name, a tracking URI, or a dict with any of `uri`, `experiment`, `run_name` and `tags`.
            A server that fails gives a warning, and training continues.
    """
    monitoring = eval_env, eval_every, eval_episodes, target_return, checkpoint_seconds
    envs = None if envs is None else read_count("envs", envs)
    if allows_one_per_process(env):
        workers = workers or envs or _SEPARATE_COPIES
        envs = envs or read_count("workers", workers)
    worker_config = WorkerConfig(workers, cluster, overlap, step_seconds, max_restarts)
    config = RunConfig(
        env, env_kwargs, steps, *monitoring, worker_config, randomize, rewards=rewards
    )
    config.fixed = fixed_players(algorithm, fixed)
    options = LoopOptions(callback, progress, max_seconds)
    seed = None if seed is None else read_count("seed", seed, minimum=0)
    trained = algorithm if isinstance(algorithm, Agent | Team) else None
    settings = require_settings(algorithm) if trained is None else trained.algorithm
    declared = {"groups": groups, "rewards": config.rewards, "sides": sides}
    if isinstance(algorithm, Team):
        config.rewards = any_core(algorithm).learner.layout.rewards
    run = None if out is None else RunFolder(Path(out).expanduser())
    target = read_target(mlflow)
    if run is not None:
        run.require_unused()
    description = config.to_json() if run or target else {}
    task = describe_task(config, description) if run else None

    with returning_on_interrupt(explain_interrupt), contextlib.ExitStack() as stack:
        stack.enter_context(devices.as_default(device))
        opened = stack.enter_context(config.open(envs, settings.default_envs))
        budget = config.steps
        config.steps += (first_step := 0 if trained is None else trained.steps)

        earlier: Start | None = None

        def start(source: Algorithm | Agent | Team) -> tuple[Agent | Team, TrainLoop]:
            nonlocal earlier
            agent: Agent | Team
            if isinstance(source, Team) or isinstance(opened.observation_space, AgentSpaces):
                agent = prepare_team(source, opened, declared, budget, seed, device)
                keep_players(any_core(agent).learner, config.fixed, opened.observation_space)
            elif groups is not None or sides is not None:
                raise TropismError("groups and sides are for an environment of several agents.")
            else:
                agent = _prepare_agent(source, opened, seed, device)
            if run is not None and agent is source:
                earlier = Start(any_core(agent).learner, any_core(agent).resume_state())
            any_core(agent).learner.bind_schedules(budget)
            loop = TrainLoop(agent, opened, config, options, stack, task=task)
            loop.start()
            return agent, loop

        try:
            agent, loop = start(algorithm)
        except UndeclaredPair as error:  # Only the first observation shows a mask in `info`.
            if trained is not None or not error.parts or settings.network.joint == ():
                raise
            agent, loop = start(
                settings.replace(network=settings.network.replace(joint=error.parts))
            )
        core, learner = any_core(agent), any_core(agent).learner
        checkpointer = None
        if description:
            description |= {"steps": config.steps, "envs": opened.size}
            description |= {"simulator": simulator_version(env, opened), "data": core.data}
        if run is not None:
            checkpointer = stack.enter_context(Checkpointer(run, config.checkpoint_seconds))
            run.require_unused()  # Another process may have used it before the lock was taken.
            description["start"] = earlier and earlier.write(run)
            checkpointer.create(learner, description, core.resume_state())
        tracking = Tracking(target, description, env_kwargs, run, progress) if target else None
        try:
            loop.run(checkpointer, first_step, tracking)
        except Exception as error:
            if isinstance(error, IndexError | ValueError):
                for hint in filter(None, (pointer_hint(x.problem) for x in learners_of(learner))):
                    error.add_note(hint)
            if checkpointer is not None and learner.steps == first_step:
                checkpointer.discard()
            raise
    core.warn_if_untrained()
    loop.warn()
    return agent


def _prepare_agent(source: Algorithm | Agent, envs: Any, seed: int | None, device: Any) -> Agent:
    """Make a new agent for the environments, or check that the given one fits them."""
    spaces = envs.observation_space, envs.action_space
    if isinstance(source, Agent):
        agent, core = source, core_of(source)
        if core.checkpointer:
            raise TropismError(
                f"The agent is saving your own loop in {core.checkpointer.run.folder}. Call "
                "agent.close() first, and give train a folder of its own."
            )
        core.require_alone("a single agent's environment")
        core.learner.problem.require_spaces(*spaces)
        core.leave_own_loop()
    else:
        agent = Agent(source, *spaces, seed=seed or 0, envs=envs.size, device=device)
        agent.envs = 1
    learner = core_of(agent).learner
    learner.set_device(device)
    learner.reseed(learner.seed if seed is None else seed)
    return agent
