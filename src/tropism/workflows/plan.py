"""What a run is to do, beside its algorithm's settings. `run.json` keeps it for `resume`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tropism.core.counts import read_count, read_number


@dataclasses.dataclass
class Plan:
    """The fields are `train`'s arguments, but `steps` is the agent's total at the end."""

    env: Any
    env_kwargs: Mapping[str, Any] | None
    steps: int
    eval_env: Any = None
    eval_every: int | None = None
    eval_episodes: int = 10
    target_return: float | None = None
    checkpoint_seconds: float | None = None

    def __post_init__(self) -> None:
        self.steps = read_count("steps", self.steps)
        self.eval_episodes = read_count("eval_episodes", self.eval_episodes, minimum=0)
        if self.eval_every is not None:
            self.eval_every = read_count("eval_every", self.eval_every)
        self.target_return = read_number("target_return", self.target_return)
        self.checkpoint_seconds = read_number("checkpoint_seconds", self.checkpoint_seconds, 0)

    def to_json(self) -> dict[str, Any]:
        """An environment is named only if an id and plain data make it again."""
        env, kwargs = self.env, dict(self.env_kwargs or {})
        try:
            json.dumps(kwargs)
        except (TypeError, ValueError):
            env, kwargs = None, {}
        return {
            **vars(self),
            "env": env if isinstance(env, str) else None,
            "env_kwargs": kwargs,
            "eval_env": self.eval_env if isinstance(self.eval_env, str | None) else {"custom": ""},
        }
