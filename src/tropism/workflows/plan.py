"""What a run is to do, beside its algorithm's settings. `run.json` keeps it for `resume`."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tropism.core.counts import read_count, read_number
from tropism.core.errors import TropismError
from tropism.drivers.crew import Crew, Staffing, open_crew
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled, open_envs

Envs = HostEnvs | Compiled | Crew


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
    staffing: Staffing = dataclasses.field(default_factory=Staffing)

    def __post_init__(self) -> None:
        self.steps = read_count("steps", self.steps)
        self.eval_episodes = read_count("eval_episodes", self.eval_episodes, minimum=0)
        if self.eval_every is not None:
            self.eval_every = read_count("eval_every", self.eval_every)
        self.target_return = read_number("target_return", self.target_return)
        self.checkpoint_seconds = read_number("checkpoint_seconds", self.checkpoint_seconds, 0)

    def open(self, count: int | None, default: int) -> contextlib.AbstractContextManager[Envs]:
        """The environments to train on, as from `open_envs`."""
        if self.staffing.workers:
            return open_crew(self.env, count, default, self.env_kwargs, self.staffing)
        return open_envs(self.env, count, default, self.env_kwargs)

    def to_json(self) -> dict[str, Any]:
        """`env` is an id or None. `env_name` is only a label."""
        env, inner = self.env, getattr(self.env, "unwrapped", self.env)
        name = getattr(env, "__qualname__", type(inner).__name__)
        return {
            **vars(self),
            "env": env if isinstance(env, str) else None,
            "env_name": env if isinstance(env, str) else name,
            "staffing": vars(self.staffing),
            "env_kwargs": _plain(dict(self.env_kwargs or {})),
            "eval_env": self.eval_env if isinstance(self.eval_env, str | None) else {"custom": ""},
        }


def _plain(kwargs: dict[str, Any]) -> dict[str, Any] | str | None:
    """As JSON or else as a Python literal, whichever gives them back unchanged, or else None."""
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(kwargs)) == kwargs:
            return kwargs
    with contextlib.suppress(SyntaxError, ValueError):
        if ast.literal_eval(repr(kwargs)) == kwargs:
            return repr(kwargs)
    return None


def saved_kwargs(description: Mapping[str, Any]) -> dict[str, Any]:
    """The environment's arguments in a run's description."""
    saved = description.get("env_kwargs", {})
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        return dict(ast.literal_eval(saved) if isinstance(saved, str) else saved)
    raise TropismError(
        "The arguments of the run's environment were not plain data, and are not in its folder. "
        "Give them again in Python, as env_kwargs."
    )
