"""Evaluates the policy now and then during training, on an environment of its own."""

import contextlib
import warnings

from tropism.agent.learner import Learner
from tropism.core.errors import TropismError, TropismWarning
from tropism.drivers.crew import Crew
from tropism.engines.remote import Failed, Home, Lost, last_line
from tropism.envs.host import EnvList, Vector
from tropism.envs.opening import Compiled, open_envs
from tropism.envs.portable import Portable
from tropism.envs.tended import Tended
from tropism.policy.policy import Policy
from tropism.reports.tally import Recent
from tropism.workflows.evaluate import play
from tropism.workflows.plan import Envs, Plan
from tropism.workflows.playing import MAX_STEPS

_FEWEST_STEPS = 5000
_SPACING = {"host": 20, "compiled": 200}
"""Steps of training for each one of evaluation, which always steps from Python."""

SEED = 2**31
"""Every evaluation plays the same episodes, which no usual seed of `evaluate` selects."""


def _share(a: Envs, b: Envs) -> bool:
    if isinstance(a, EnvList) and isinstance(b, EnvList):
        return any(x.unwrapped is y.unwrapped for x in a.envs for y in b.envs)
    return isinstance(a, Vector) and isinstance(b, Vector) and a.env is b.env


def _examine(home: Home, source: Portable, seconds: float, policy: Policy, episodes: int) -> float:
    if "examined" not in home.kept:
        made = Tended(source, 1, seconds, home.kept["envs"].making_seconds)
        home.kept["examined"] = home.enter_context(contextlib.closing(made))
    envs = home.kept["examined"]
    try:
        return play(policy, envs, episodes, SEED, MAX_STEPS).mean
    except Exception:
        with contextlib.suppress(Exception):
            home.kept.pop("examined").close()
        raise
    finally:
        envs.rest()


class Examiner:
    """When it evaluates depends on the steps alone, so a resumed run evaluates at the same ones."""

    def __init__(self, plan: Plan, trained_on: Envs, stack: contextlib.ExitStack) -> None:
        self._plan, self._stack = plan, stack
        self._spacing = _SPACING["compiled" if isinstance(trained_on, Compiled) else "host"]
        self._spacing *= max(plan.staffing.workers, 1)
        self._trained_on = trained_on
        self._envs: Envs | None = None
        self.last_step = self.next_step = 0
        self._failed = False
        if plan.eval_env is not None:
            kwargs = plan.env_kwargs if plan.eval_env == plan.env else None
            self._envs = stack.enter_context(open_envs(plan.eval_env, None, 1, kwargs))
        elif isinstance(trained_on, Compiled):
            self._envs = trained_on

    @staticmethod
    def possible(plan: Plan, trained_on: Envs) -> bool:
        """An environment that the user holds is in mid-episode, and cannot be used."""
        again = isinstance(trained_on, Compiled) or trained_on.repeatable
        return plan.eval_episodes > 0 and (plan.eval_env is not None or again)

    def require_fit(self, learner: Learner) -> None:
        if self._envs is not None:
            if _share(self._envs, self._trained_on):
                raise TropismError(
                    "eval_env must be separate from env, whose episodes it would cut."
                )
            learner.problem.require_spaces(self._envs.observation_space, self._envs.action_space)

    def wait_from(self, steps: int) -> None:
        every = self._plan.eval_every
        self.last_step = steps
        self.next_step = (steps // every + 1) * every if every else steps + _FEWEST_STEPS

    def __call__(self, learner: Learner, recent: Recent, *, final: bool) -> float | None:
        """The mean return, if an evaluation is due."""
        plan, steps = self._plan, learner.steps
        if steps < self.next_step and not final:
            return None
        if plan.eval_every is None:
            if not recent.episodes:  # They may never end.
                self.next_step = steps + _FEWEST_STEPS
                return None
            cost = plan.eval_episodes * recent.mean_length
            self.next_step = self.last_step + round(self._spacing * cost)
            if steps < self.next_step and not final:
                return None
        self.wait_from(steps)
        policy = Policy(learner.actor, learner.masked, None)
        if self._envs is None and isinstance(crew := self._trained_on, Crew):
            return self._in_a_worker(crew, policy, recent)
        if self._envs is None:
            self._envs = self._open_another()
        # Then there is no separate one to be had.
        if isinstance(self._envs, Crew) or _share(self._envs, self._trained_on):
            return None
        return play(policy, self._envs, plan.eval_episodes, SEED, MAX_STEPS).mean

    def _in_a_worker(self, crew: Crew, policy: Policy, recent: Recent) -> float | None:
        """The simulator may crash, or be installed on the workers' machines alone."""
        episodes = self._plan.eval_episodes
        steps = episodes * (recent.mean_length if recent.episodes else MAX_STEPS)
        try:
            score = crew.borrow(steps, _examine, crew.source, crew.step_seconds, policy, episodes)
        except (Failed, Lost) as error:
            self._envs = crew if self._failed else None
            self._failed, then = True, " No more are made." * self._failed
            message = f"An evaluation failed, and is left out: {last_line(str(error.args[0]))}."
            warnings.warn(message + then, TropismWarning, stacklevel=1)
            return None
        self._failed = False
        return score

    def _open_another(self) -> Envs:
        """A simulator may allow only so many instances, which is no reason to end the run."""
        plan = self._plan
        try:
            return self._stack.enter_context(open_envs(plan.env, None, 1, plan.env_kwargs))
        except Exception as error:
            warnings.warn(
                f"No further environment could be made for evaluating ({error!r}). Training goes "
                "on without evaluations. eval_episodes=0 leaves them out from the start.",
                TropismWarning,
                stacklevel=1,
            )
            return self._trained_on
