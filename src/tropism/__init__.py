"""Applied deep reinforcement learning, compiled with JAX.

The names here are the public interface. Each is imported on first use, so that `import tropism`
loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tropism.core.errors import TropismError, TropismWarning
from tropism.core.extras import require_extra as _require_extra
from tropism.core.process import configure

if TYPE_CHECKING:
    from tropism import extend, optim
    from tropism.agent.agent import Agent, load
    from tropism.algorithms.a2c import A2C
    from tropism.algorithms.dqn import DQN
    from tropism.algorithms.ppo import PPO
    from tropism.algorithms.sac import SAC
    from tropism.algorithms.td3 import TD3
    from tropism.algorithms.trpo import TRPO
    from tropism.algorithms.value_gradient import ValueGradient
    from tropism.algorithms.vpg import VPG
    from tropism.core.schedules import Cosine, Exponential, Linear
    from tropism.envs.compiled import CompiledEnv
    from tropism.envs.gymnax import from_gymnax
    from tropism.nn.network import Network, SoftTree
    from tropism.policy.baseline import random_policy
    from tropism.policy.policy import Policy
    from tropism.reports.rules import Rules
    from tropism.workflows.appraise import appraise
    from tropism.workflows.check import check
    from tropism.workflows.classifier import SoftTreeClassifier as SoftTreeClassifier
    from tropism.workflows.distill import distill
    from tropism.workflows.evaluate import Evaluation, evaluate
    from tropism.workflows.fit import fit
    from tropism.workflows.gradients import gradients
    from tropism.workflows.imitate import imitate
    from tropism.workflows.many import train_many
    from tropism.workflows.model import Model
    from tropism.workflows.record import record
    from tropism.workflows.resume import resume
    from tropism.workflows.train import train
    from tropism.workflows.tune import tune

__version__ = "0.1.0"

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "TRPO",
    "VPG",
    "Agent",
    "CompiledEnv",
    "Cosine",
    "Evaluation",
    "Exponential",
    "Linear",
    "Model",
    "Network",
    "Policy",
    "Rules",
    "SoftTree",
    "TropismError",
    "TropismWarning",
    "ValueGradient",
    "appraise",
    "check",
    "configure",
    "distill",
    "evaluate",
    "extend",
    "fit",
    "from_gymnax",
    "gradients",
    "imitate",
    "load",
    "optim",
    "random_policy",
    "record",
    "resume",
    "train",
    "train_many",
    "tune",
]

_MODULES = {
    "agent.agent": ("Agent", "load"),
    "algorithms": ("A2C", "DQN", "PPO", "SAC", "TD3", "TRPO", "VPG", "ValueGradient"),
    "policy.baseline": ("random_policy",),
    "core.schedules": ("Cosine", "Exponential", "Linear"),
    "envs.compiled": ("CompiledEnv",),
    "envs.gymnax": ("from_gymnax",),
    "nn.network": ("Network", "SoftTree"),
    "policy.policy": ("Policy",),
    "workflows.evaluate": ("Evaluation", "evaluate"),
    "workflows.appraise": ("appraise",),
    "reports.rules": ("Rules",),
    "workflows.classifier": ("SoftTreeClassifier",),
    "workflows.distill": ("distill",),
    "workflows.fit": ("fit",),
    "workflows.imitate": ("imitate",),
    "workflows.record": ("record",),
    "workflows.many": ("train_many",),
    "workflows.model": ("Model",),
    "workflows.check": ("check",),
    "workflows.gradients": ("gradients",),
    "workflows.resume": ("resume",),
    "workflows.train": ("train",),
    "workflows.tune": ("tune",),
}

if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("extend", "optim"):
            return importlib.import_module(f"tropism.{name}")
        if name == "SoftTreeClassifier":  # Not in __all__, so that `import *` needs no extra.
            _require_extra("sklearn", name, "sklearn")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"tropism.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'tropism' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "SoftTreeClassifier", "__version__"]
