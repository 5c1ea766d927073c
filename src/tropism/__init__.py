"""Applied deep reinforcement learning, compiled with JAX.

The public names below are imported on first use, so that `import tropism` loads no JAX.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from tropism.utils.errors import TropismError as TropismError
from tropism.utils.errors import TropismWarning as TropismWarning
from tropism.utils.optional import require_extra as _require_extra
from tropism.utils.runtime import configure as configure

if TYPE_CHECKING:
    from tropism import extend as extend
    from tropism import optim as optim
    from tropism.agent.agent import Agent as Agent
    from tropism.agent.loading import load as load
    from tropism.agent.team import Team as Team
    from tropism.agent.transfer import transfer as transfer
    from tropism.algorithms.a2c import A2C as A2C
    from tropism.algorithms.dqn import DQN as DQN
    from tropism.algorithms.ppo import PPO as PPO
    from tropism.algorithms.sac import SAC as SAC
    from tropism.algorithms.td3 import TD3 as TD3
    from tropism.algorithms.trpo import TRPO as TRPO
    from tropism.algorithms.value_gradient import ValueGradient as ValueGradient
    from tropism.algorithms.vpg import VPG as VPG
    from tropism.core.schedules import Cosine as Cosine
    from tropism.core.schedules import Exponential as Exponential
    from tropism.core.schedules import Linear as Linear
    from tropism.envs.compiled.base import CompiledEnv as CompiledEnv
    from tropism.envs.compiled.gymnax import from_gymnax as from_gymnax
    from tropism.envs.fmu.factory import from_fmu as from_fmu
    from tropism.evaluation.appraise import appraise as appraise
    from tropism.evaluation.check import check as check
    from tropism.evaluation.compare import compare as compare
    from tropism.evaluation.estimate import estimate as estimate
    from tropism.evaluation.evaluate import Evaluation as Evaluation
    from tropism.evaluation.evaluate import evaluate as evaluate
    from tropism.evaluation.gradients import gradients as gradients
    from tropism.evaluation.players import single_agent_env as single_agent_env
    from tropism.evaluation.record import record as record
    from tropism.evaluation.sweep import sweep as sweep
    from tropism.experiments.train_many import train_many as train_many
    from tropism.experiments.tune import tune as tune
    from tropism.explain.rules import Rules as Rules
    from tropism.imitation.distill import distill as distill
    from tropism.imitation.imitate import imitate as imitate
    from tropism.nn.network import Network as Network
    from tropism.nn.network import SoftTree as SoftTree
    from tropism.policy.policy import Policy as Policy
    from tropism.policy.policy import random_policy as random_policy
    from tropism.policy.team import TeamPolicy as TeamPolicy
    from tropism.reporting.report import report as report
    from tropism.storage.logs.read import read_log as read_log
    from tropism.supervised.classifier import SoftTreeClassifier as SoftTreeClassifier
    from tropism.supervised.fit import fit as fit
    from tropism.supervised.model import Model as Model
    from tropism.training.repeat import repeat as repeat
    from tropism.training.resume import resume as resume
    from tropism.training.train import train as train

__version__ = "0.1.0"

_MODULES = {
    "agent.agent": ("Agent",),
    "agent.loading": ("load",),
    "agent.team": ("Team",),
    "policy.team": ("TeamPolicy",),
    "evaluation.players": ("single_agent_env",),
    "agent.transfer": ("transfer",),
    "algorithms": ("A2C", "DQN", "PPO", "SAC", "TD3", "TRPO", "VPG", "ValueGradient"),
    "core.schedules": ("Cosine", "Exponential", "Linear"),
    "envs.compiled.base": ("CompiledEnv",),
    "envs.compiled.gymnax": ("from_gymnax",),
    "envs.fmu.factory": ("from_fmu",),
    "nn.network": ("Network", "SoftTree"),
    "policy.policy": ("Policy", "random_policy"),
    "evaluation.evaluate": ("Evaluation", "evaluate"),
    "evaluation.compare": ("compare",),
    "evaluation.estimate": ("estimate",),
    "storage.logs.read": ("read_log",),
    "reporting.report": ("report",),
    "training.repeat": ("repeat",),
    "evaluation.sweep": ("sweep",),
    "evaluation.appraise": ("appraise",),
    "explain.rules": ("Rules",),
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

if not TYPE_CHECKING:  # Hidden, so that a type checker reads the imports above instead.
    __all__ = ["TropismError", "TropismWarning", "configure", "extend", "optim"]
    __all__ += [name for names in _MODULES.values() for name in names]

    def _import(module: str) -> Any:
        """Import with the garbage collector paused, since it would take a sixth of the time."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module(f"tropism.{module}")
        finally:
            if collecting:
                gc.enable()

    def __getattr__(name: str) -> Any:
        if name in ("extend", "optim"):
            return importlib.import_module(f"tropism.{name}")
        if name == "SoftTreeClassifier":  # Not in __all__, so that `import *` needs no extra.
            _require_extra("sklearn", name, "sklearn")
            return importlib.import_module("tropism.supervised.classifier").SoftTreeClassifier
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(_import(module), name)
                return globals()[name]
        raise AttributeError(f"module 'tropism' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "SoftTreeClassifier", "__version__"]
