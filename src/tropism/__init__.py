"""Applied deep reinforcement learning, compiled with JAX.

The public names below are imported on first use, so that `import tropism` loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.optional import require_extra as _require_extra
from tropism.utils.runtime import configure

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
    from tropism.envs.compiled.base import CompiledEnv
    from tropism.envs.compiled.gymnax import from_gymnax
    from tropism.evaluation.appraise import appraise
    from tropism.evaluation.check import check
    from tropism.evaluation.evaluate import Evaluation, evaluate
    from tropism.evaluation.gradients import gradients
    from tropism.evaluation.record import record
    from tropism.experiments.train_many import train_many
    from tropism.experiments.tune import tune
    from tropism.explain.rules import Rules
    from tropism.imitation.distill import distill
    from tropism.imitation.imitate import imitate
    from tropism.nn.network import Network, SoftTree
    from tropism.policy.policy import Policy
    from tropism.policy.random_policy import random_policy
    from tropism.supervised.classifier import SoftTreeClassifier as SoftTreeClassifier
    from tropism.supervised.fit import fit
    from tropism.supervised.model import Model
    from tropism.training.resume import resume
    from tropism.training.train import train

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
    "policy.random_policy": ("random_policy",),
    "core.schedules": ("Cosine", "Exponential", "Linear"),
    "envs.compiled.base": ("CompiledEnv",),
    "envs.compiled.gymnax": ("from_gymnax",),
    "nn.network": ("Network", "SoftTree"),
    "policy.policy": ("Policy",),
    "evaluation.evaluate": ("Evaluation", "evaluate"),
    "evaluation.appraise": ("appraise",),
    "explain.rules": ("Rules",),
    "supervised.classifier": ("SoftTreeClassifier",),
    "imitation.distill": ("distill",),
    "supervised.fit": ("fit",),
    "imitation.imitate": ("imitate",),
    "evaluation.record": ("record",),
    "experiments.train_many": ("train_many",),
    "supervised.model": ("Model",),
    "evaluation.check": ("check",),
    "evaluation.gradients": ("gradients",),
    "training.resume": ("resume",),
    "training.train": ("train",),
    "experiments.tune": ("tune",),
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
