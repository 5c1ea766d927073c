"""One of many runs, and how it is trained: in a fleet, or in a process of its own."""

import contextlib
import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import holding
from tropism.agent.keeper import Keeper
from tropism.agent.learner import Learner, uninterrupted
from tropism.core.errors import Diverged
from tropism.drivers.fleet import Fleet
from tropism.engines.pool import Pool
from tropism.engines.remote import Home, sendable
from tropism.envs import watchdog
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled, open_envs
from tropism.envs.portable import Portable
from tropism.policy.policy import Policy
from tropism.reports.progress import ProgressBar
from tropism.reports.tally import ROW_STEPS, Recent, Row, Tally
from tropism.storage.runs import Run
from tropism.workflows import examiner
from tropism.workflows.evaluate import play
from tropism.workflows.plan import Plan
from tropism.workflows.playing import MAX_STEPS
from tropism.workflows.resume import resume
from tropism.workflows.signals import deferred_signals
from tropism.workflows.train import train
from tropism.workflows.training import TARGET_EPISODES

_UNKEPT_ROWS = 20
"""Without a folder nobody reads the rows, and with thousands of runs they would cost seconds."""
_SAVE_SECONDS, _SAVE_COST = 60.0, 0.01


@dataclasses.dataclass
class Member:
    learner: Learner
    run: Run | None
    metrics: Row = dataclasses.field(default_factory=dict)
    failure: str | None = None

    def __post_init__(self) -> None:
        self.recent = Recent(TARGET_EPISODES)
        self._unsaved: list[Row] = []

    @property
    def score(self) -> float:
        """The last evaluation, or without one the mean return at the end of training."""
        trained = self.recent.mean_return if self.recent.episodes else math.nan
        return trained if (found := self.metrics.get("evaluation")) is None else found

    def evaluate(self, envs: HostEnvs | Compiled, episodes: int) -> None:
        if episodes:
            policy = Policy(self.learner.actor, self.learner.masked, None)
            with contextlib.suppress(Diverged):
                self.metrics["evaluation"] = play(
                    policy, envs, episodes, examiner.SEED, MAX_STEPS
                ).mean

    def report(self, tally: Tally, seconds: float) -> None:
        counts = {"steps": self.learner.steps, "updates": self.learner.updates, "seconds": seconds}
        self.metrics = {**counts, "steps_per_second": tally.steps / tally.seconds, **tally.row()}
        self.recent.add(tally)
        self._unsaved += [self.metrics] * (self.run is not None)

    def create(self, description: dict[str, Any], folder: Path) -> None:
        """Make its run folder within `folder`, so that it can be resumed before its turn."""
        if self.run is not None:
            self.learner.state = self.learner.initial_state()
            with Keeper(Run(folder / self.run.folder.name), None) as keeper:
                keeper.create(self.learner, {**description, "envs": self.learner.problem.envs})

    def save(self, lanes: saving.Progress, seconds: float) -> None:
        """The folder is opened only for this, since there may be more runs than open files."""
        if self.run is not None:
            with Keeper(self.run, None) as keeper:
                keeper.reopen(self.learner, {"seconds": seconds})
                while self._unsaved:
                    keeper.log(self._unsaved.pop(0))
                keeper.checkpoint(self.learner, {**lanes, "recent": list(self.recent.stretches)})
                if (score := self.metrics.get("evaluation")) is not None:
                    keeper.offer(self.learner, score)


def in_a_fleet(
    members: Sequence[Member], envs: Compiled, plan: Plan, device: str | None, bar: ProgressBar
) -> None:
    """The members' settings may differ in their floats alone."""
    fleet, began = Fleet([x.learner for x in members], envs.env, device), time.monotonic()
    rollout, kept = math.prod(members[0].learner.rollout_shape), members[0].run is not None
    total = math.ceil(plan.steps / rollout)
    per_row = math.ceil(max(ROW_STEPS, 0 if kept else plan.steps / _UNKEPT_ROWS) / rollout)

    def save(episodes: int = 0, *, sound: bool = True) -> float:
        """It returns when the next is due."""
        started = time.monotonic()
        for member, lanes in zip(members, fleet.hand_over(), strict=True):
            member.evaluate(envs, episodes)
            member.save(lanes if sound else {}, started - began)
        return time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVE_COST)

    due = time.monotonic() + _SAVE_SECONDS if kept else math.inf
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals()) if kept else []
        while fleet.rollouts < total and not signals and len(fleet.failures) < len(members):
            with uninterrupted():
                steps = 0
                for number, tally in fleet.run(per_row, total - fleet.rollouts):
                    members[number].report(tally, time.monotonic() - began)
                    bar.add(tally)
                    steps += tally.steps
            bar.advance(steps)
            if fleet.fault is not None:
                save(sound=False)
                raise fleet.fault
            due = save() if time.monotonic() >= due else due
        save(0 if signals else plan.eval_episodes)
    for number, error in fleet.failures.items():
        members[number].failure = str(error)


@dataclasses.dataclass
class _Job:
    """What a process needs to train one member."""

    member: dict[str, Any]
    source: Portable
    plan: Plan
    device: str | None
    step_seconds: float
    folder: Path | dict[str, bytes] | None
    """Its run folder, or where there may be no shared file system, what that holds."""

    def __call__(self, home: Home) -> tuple[Any, ...]:
        with watchdog.limit(self.step_seconds):
            return self._run()

    def _run(self) -> tuple[Any, ...]:
        if not isinstance(self.folder, dict):
            return self._train(self.folder), None
        with tempfile.TemporaryDirectory() as folder:
            Run(Path(folder)).put_files(self.folder)
            found: Any
            try:
                found = self._train(Path(folder))
            except Exception as error:  # Its checkpoint must still get home.
                vars(error).pop("__notes__", None)  # They name this folder.
                found = sendable(error)
            return found, Run(Path(folder)).files()

    def _train(self, out: Path | None) -> tuple[Any, ...]:
        member, plan = Member(Learner(**self.member), None), self.plan

        def note(row: Any) -> None:
            member.metrics, count = row, row["episodes"]
            member.recent.add(Tally(episodes=count, returns=count * (row["return"] or 0)))

        env, kwargs = self.source.unpacked()
        given: dict[str, Any] = {"callback": note, "progress": False, "device": self.device}
        given |= {"env": env, "env_kwargs": kwargs}
        try:
            if out is None:
                member.learner.state = member.learner.initial_state()
                agent, count = holding(member.learner), member.learner.problem.envs
                train(algorithm=agent, steps=plan.steps, envs=count, **given)
            else:
                resume(out, algorithm=member.learner.requested, **given)
        except Diverged as error:
            member.failure = str(error)
        if out is not None:
            member.learner = saving.load(out, member.learner.requested)
        if plan.eval_episodes and (member.failure or "evaluation" not in member.metrics):
            with open_envs(env, None, 1, kwargs) as envs:
                member.evaluate(envs, plan.eval_episodes)
        contents = saving.contents(member.learner, replay=True)
        return contents, member.metrics, member.recent, member.failure


def in_a_pool(
    members: Sequence[Member],
    plan: Plan,
    pool: Pool,
    places: Sequence[str | None],
    step_seconds: float,
    bar: ProgressBar,
) -> None:
    """They take the devices of `places` in turn. An error in one stops the others."""
    source = Portable.of(plan.env, plan.env_kwargs)
    plan = dataclasses.replace(plan, env=None, env_kwargs=None)
    waiting = list(zip(members, itertools.cycle(places)))
    while waiting or pool.running:
        while waiting and pool.running < pool.size:
            member, place = waiting.pop(0)
            facts = {x: getattr(member.learner, x) for x in ("requested", "problem", "seed")}
            run = member.run
            folder = None if run is None else run.folder if pool.shares_files else run.files()
            pool.submit(member, _Job(facts, source, plan, place, step_seconds, folder))
        member, reply = pool.next()
        found, files = reply.result()
        if files is not None:
            with member.run.locked():
                member.run.put_files(files)
        if isinstance(found, Exception):
            raise found
        (arrays, header), member.metrics, member.recent, member.failure = found
        member.learner = saving.restore(Path(), arrays, header, member.learner.requested)[0]
        bar.advance(plan.steps)
