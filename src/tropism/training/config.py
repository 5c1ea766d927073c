"""A run's configuration apart from its algorithm's settings, as saved in `run.json`."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from tropism.agent.team_layout import read_rewards
from tropism.drivers.worker_group import WorkerConfig, WorkerGroup, open_workers
from tropism.envs import env_spec
from tropism.envs.factory import CompiledEnvs, open_envs
from tropism.envs.host import HostEnvs
from tropism.envs.lineup import with_lineup
from tropism.envs.randomized import randomized, read_ranges
from tropism.evaluation.players import lineup_of
from tropism.utils.credentials import redact
from tropism.utils.parsing import read_count, read_number

Envs = HostEnvs | CompiledEnvs | WorkerGroup


@dataclasses.dataclass
class RunConfig:
    """The arguments of `train`, except that `steps` is the agent's total at the end of the run."""

    env: Any
    env_kwargs: Mapping[str, Any] | None
    steps: int
    eval_env: Any = None
    eval_every: int | None = None
    eval_episodes: int = 10
    target_return: float | None = None
    checkpoint_seconds: float | None = None
    staffing: WorkerConfig = dataclasses.field(default_factory=WorkerConfig)
    """The workers' configuration. The field's name is a key of `run.json`."""
    randomize: Any = None
    fixed: Any = None
    """The players of a team's fixed agents, which its checkpoints hold and `run.json` does not."""
    rewards: Any = None

    def __post_init__(self) -> None:
        self.steps = read_count("steps", self.steps)
        self.eval_episodes = read_count("eval_episodes", self.eval_episodes, minimum=0)
        if self.eval_every is not None:
            self.eval_every = read_count("eval_every", self.eval_every)
        self.target_return = read_number("target_return", self.target_return)
        self.checkpoint_seconds = read_number("checkpoint_seconds", self.checkpoint_seconds, 0)
        self.randomize, self.rewards = read_ranges(self.randomize), read_rewards(self.rewards)

    @property
    def source(self) -> Any:
        """The environment to train in, which draws its arguments if there is `randomize`."""
        return randomized(self.with_fixed(self.env), self.randomize)

    def with_fixed(self, env: Any) -> Any:
        return with_lineup(env, lineup_of(self.fixed or {}, rewards=self.rewards))

    def open(self, count: int | None, default: int) -> contextlib.AbstractContextManager[Envs]:
        """Open the training environments, in workers if there are any."""
        if self.staffing.workers:
            return open_workers(self.source, count, default, self.env_kwargs, self.staffing)
        return open_envs(self.source, count, default, self.env_kwargs)

    def to_json(self) -> dict[str, Any]:
        """Return the configuration as JSON data, without credentials."""
        cluster = self.staffing.cluster
        return {
            **{name: x for name, x in vars(self).items() if name != "fixed"},
            **env_spec.describe(self.env, self.env_kwargs),
            "randomize": env_spec.encode(self.randomize),
            "staffing": {**vars(self.staffing), "cluster": cluster and redact(cluster)},
            "eval_env": self.eval_env if isinstance(self.eval_env, str | None) else {"custom": ""},
        }
