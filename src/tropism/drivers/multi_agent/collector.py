"""Turns the results of environments of several agents into the steps of each group."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.agent.team_learner import TeamLearner
from tropism.core.types import HostArray
from tropism.drivers.multi_agent.columns import LEARNER, GroupColumns
from tropism.drivers.multi_agent.critic_state import CriticState
from tropism.drivers.multi_agent.departures import Departures, Outcome
from tropism.envs.multi_agent.pettingzoo import Turn
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.spaces.batches import BadObservation, read_observations
from tropism.spaces.teams import Name
from tropism.spaces.validation import CheckedObservation, locate_error

Turns = Mapping[int, Turn]


class _Batch(NamedTuple):
    """The checked observations of some columns of one group."""

    group: int
    columns: list[int]
    checked: CheckedObservation


class Checked(NamedTuple):
    """All that the turns give and that might be invalid."""

    acting: list[_Batch]
    truncated: list[_Batch]


class TeamCollector:
    """Fills one rollout for each group. `check` changes nothing, and what follows cannot fail."""

    def __init__(self, team: TeamLearner, envs: int) -> None:
        self._team, layout = team, team.layout
        pairs = zip(team.groups, layout.groups.values(), strict=True)
        self.groups = [GroupColumns(*pair, team.rollout_shape[0]) for pair in pairs]
        self._place = {
            x: (g, i) for g, own in enumerate(self.groups) for i, x in enumerate(own.names)
        }
        self._positions = [[layout.names.index(x) for x in own.names] for own in self.groups]
        self._departures = Departures(layout, envs, charged=bool(team.algorithm.limits))
        self._state = CriticState(layout, [x.problem.observations for x in team.groups], envs)
        self._reads_state = layout.state == "state"
        self.acting: list[list[Name]] = [[] for _ in range(envs)]
        """The agents whose actions each environment takes next."""
        self.lengths = [0] * envs

    def column(self, env: int, name: Name) -> tuple[int, int]:
        group, member = self._place[name]
        return group, env * len(self.groups[group].names) + member

    def act(self, time: int) -> list[HostArray]:
        """Return each group's executed actions by column, of which the waiting ones are set."""
        tables = []
        for g, group in enumerate(self.groups):
            tables.append(np.zeros((group.size, group.learner.problem.actions.size), np.float32))
            if group.waiting.any():
                pool = {number: actors[g] for number, actors in self._team.pool.actors.items()}
                columns, actions = group.act(time, pool)
                tables[-1][columns] = actions
        return tables

    def to_user(
        self, tables: list[HostArray], acting: Mapping[int, Iterable[Name]]
    ) -> dict[int, Any]:
        """Return the actions of these agents, by environment and name."""
        actions: dict[int, dict[Name, Any]] = {env: {} for env in acting}
        for group, table, (columns, envs, names) in zip(
            self.groups, tables, self._sort(acting), strict=True
        ):
            for env, name, action in zip(envs, names, group.to_user(table[columns]), strict=True):
                actions[env][name] = action
        return actions

    def _sort(
        self, agents: Mapping[int, Iterable[Name]]
    ) -> list[tuple[list[int], list[int], list[Name]]]:
        """Return each group's columns of these agents in order, with their indices and names."""
        found = []
        for group in self.groups:
            columns: list[int] = []
            envs: list[int] = []
            names: list[Name] = []
            for env in sorted(agents):
                given, first = agents[env], env * len(group.names)
                if list(given) == group.names:  # The usual case has no loop over agents.
                    own, indices = group.names, range(first, first + len(group.names))
                else:
                    own = [x for x in group.names if x in given]
                    indices = [first + self._place[x][1] for x in own]  # type: ignore[assignment]
                columns += indices
                envs += itertools.repeat(env, len(own))
                names += own
            found.append((columns, envs, names))
        return found

    def check(self, turns: Turns, *, started: bool) -> Checked:
        """Validate the observations that are acted on or bootstrapped from, and the states."""
        observed = {env: (turn.observations, turn.infos) for env, turn in turns.items()}
        final = {}
        for env, turn in turns.items():
            cut = {k: x for k, x in turn.left.items() if x.truncated} if turn.left else None
            if cut:
                final[env] = (
                    {k: x.observation for k, x in cut.items()},
                    {k: x.info for k, x in cut.items()},
                )
            if self._reads_state and (cut or turn.present):
                self._state.check(turn.state)
        truncated = self._read(final, started, acts=False) if final else []
        return Checked(self._read(observed, started, acts=True), truncated)

    def _read(
        self, given: Mapping[int, tuple[Any, Any]], started: bool, *, acts: bool
    ) -> list[_Batch]:
        batches = []
        for g, (columns, envs, names) in enumerate(self._sort({k: x[0] for k, x in given.items()})):
            if not columns:
                continue
            learner, pairs = self.groups[g].learner, list(zip(envs, names, strict=True))
            values, infos = [given[env][0][name] for env, name in pairs], [None] * len(pairs)
            if any(x[1] for x in given.values()):
                infos = [given[env][1].get(name) for env, name in pairs]
            try:
                checked = read_observations(
                    learner.problem, values, infos, learner.masked if acts else None
                )
            except BadObservation as error:
                env, name = pairs[error.index]
                step = 0 if started else self.lengths[env] + 1
                raise locate_error(f"For {name}, {error}", env, step) from None
            batches.append(_Batch(g, columns, checked))
        return batches

    def start(self, turns: Turns, checked: Checked, players: Mapping[int, Any]) -> None:
        """Begin episodes. `players` has, for a game of self-play, the player of each agent."""
        for env in turns:
            self.lengths[env], self._departures.absent[env] = 0, []
            for g, group in enumerate(self.groups):
                own = [players[env][x] for x in group.names] if players else LEARNER
                group.start_episode(env, own)
                self._state.forget(g, slice(env * len(group.names), (env + 1) * len(group.names)))
        self._take_state(turns, checked)
        self._observe(turns, checked)

    def record(self, turns: Turns, checked: Checked, costs: HostArray | None) -> None:
        """Record a step of these environments. Any other must have been abandoned."""
        rewards = np.zeros((len(self.acting), len(self._place)), np.float32)
        outcomes: dict[int, Outcome] = {}
        for env, turn in turns.items():
            self.lengths[env] += 1
            rewards[env] = self._departures.rewards(env, turn)
            if turn.left or self._departures.absent[env]:
                outcomes[env] = self._departures.outcome(
                    env, turn, lambda x, env=env: self._is_open(env, x)
                )
        for group, positions in zip(self.groups, self._positions, strict=True):
            group.add_rewards(rewards[:, positions].ravel(), costs)
        self._take_state(turns, checked)
        if outcomes:
            self._end_steps(outcomes, checked)
        self._observe(turns, checked)

    def _is_open(self, env: int, name: Name) -> bool:
        group, column = self.column(env, name)
        return bool(self.groups[group].open[column])

    def _take_state(self, turns: Turns, checked: Checked) -> None:
        if self._reads_state:
            self._state.set({env: x.state for env, x in turns.items() if x.state is not None})
        for batch in (*checked.acting, *checked.truncated):
            self._state.observe(batch.group, batch.columns, batch.checked.fields)

    def _end_steps(self, outcomes: dict[int, Outcome], checked: Checked) -> None:
        states = self._state.values
        for kind in ("terminated", "absent", "absent_truncated"):
            agents = {env: names for env, x in outcomes.items() if (names := getattr(x, kind))}
            for g, (columns, _, _) in enumerate(self._sort(agents) if agents else ()):
                if columns:
                    self._state.forget(g, columns)
                    if kind == "terminated":
                        self.groups[g].terminate(columns)
                    else:
                        self.groups[g].pass_absent(columns, states, last=kind != "absent")
        for batch in checked.truncated:
            self.groups[batch.group].truncate(batch.columns, batch.checked, states)
        for batch in checked.truncated:
            self._state.forget(batch.group, batch.columns)

    def _observe(self, turns: Turns, checked: Checked) -> None:
        for batch in checked.acting:
            self.groups[batch.group].observe(batch.columns, batch.checked, self._state.values)
        for env, turn in turns.items():
            self.acting[env] = list(turn.observations)

    def hand_over(self, env: int, players: Mapping[Name, int]) -> None:
        for group in self.groups:
            group.hand_over(env, [players[name] for name in group.names])

    def abandon(self, env: int) -> None:
        """Truncate an environment's episode after its last complete steps."""
        self.acting[env], self._departures.absent[env] = [], []
        for group in self.groups:
            group.abandon(env)

    def matches(self, env: int, turn: Turn) -> bool:
        """Return whether a replayed episode has reached the stored observations."""
        batches = self.check({env: turn}, started=False).acting
        same = (self.groups[x.group].matches(x.columns, x.checked) for x in batches)
        return list(turn.observations) == self.acting[env] and all(same)

    def flush(self, accumulator: MetricsAccumulator) -> None:
        """Update every group. With several, their metrics have the group's name in front."""
        updates = 0
        for label, group in zip(self._team.layout.groups, self.groups, strict=True):
            own = MetricsAccumulator(times=accumulator.times)
            group.flush(own)
            updates = max(updates, own.updates)
            for name, total in own.metrics.items():
                if len(self.groups) > 1 and not name.startswith("cost/"):
                    accumulator.metrics[f"{label}/{name}"] += total
                elif group is self.groups[0]:
                    accumulator.metrics[name] += total
        self._team.updates += updates
        accumulator.updates += updates

    def resume_state(self) -> ResumeState:
        saved: ResumeState = {"acting": self.acting, "lengths": self.lengths}
        saved |= self._departures.resume_state() | add_prefix("state/", self._state.arrays())
        for g, group in enumerate(self.groups):
            saved |= add_prefix(f"{g}/", group.resume_state())
        return saved

    def restore(self, saved: ResumeState) -> bool:
        """Restore a checkpoint's rollouts, and return whether they fit."""
        if not all(x.restore(strip_prefix(f"{g}/", saved)) for g, x in enumerate(self.groups)):
            return False
        self.acting, self.lengths = saved["acting"], saved["lengths"]
        self._departures.restore(saved)
        for name, array in self._state.arrays().items():
            array[:] = saved[f"state/{name}"]
        return True
