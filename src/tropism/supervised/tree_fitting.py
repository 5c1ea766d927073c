"""The stages of fitting a tree: harden the soft gates, prune, and fine-tune what remains."""

import dataclasses
import math

import numpy as np

from tropism.nn.network import SoftTree
from tropism.nn.tree import BETA, GATE_NORM
from tropism.supervised.penalties import TreePenalties
from tropism.supervised.predictor import Examples, Loss, Predictor
from tropism.supervised.pruning import numpy_tree, prune_tree, sparsify_gates
from tropism.supervised.trainer import FitConfig, History, fit_predictor

_HARDENING = 5.0
"""The factor by which the gates' beta grows in training."""
_CHANGED_DECISIONS = 0.002
"""The share of a gate's decisions that dropping terms may change, before adding `sparsity` / 4."""


def train(
    predictor: Predictor,
    settings: object,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    config: FitConfig,
    rng: np.random.Generator,
) -> tuple[Predictor, History]:
    """Train a predictor with `fit_predictor`, in several stages if it is a tree."""
    if not isinstance(settings, SoftTree):
        return fit_predictor(predictor, loss, examples, held_out, config, rng)
    predictor, history = harden(predictor, settings, loss, examples, held_out, config, rng)
    predictor = prune_tree(predictor, loss, examples, settings.max_leaves)
    tolerance = _CHANGED_DECISIONS + min(settings.sparsity / 4, 0.05)
    predictor = sparsify_gates(predictor, examples, tolerance)
    # Fine-tune for a quarter as long without penalties, and prune again.
    epochs, rate = math.ceil(config.epochs / 4), config.learning_rate / 2
    config = dataclasses.replace(config, epochs=epochs, learning_rate=rate)
    penalties = TreePenalties(0.0, 0.0, BETA * _HARDENING / 2, BETA * _HARDENING * 2)
    predictor, more = fit_predictor(predictor, loss, examples, held_out, config, rng, penalties)
    return prune_tree(predictor, loss, examples, settings.max_leaves), history + more


def harden(
    predictor: Predictor,
    settings: SoftTree,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    config: FitConfig,
    rng: np.random.Generator,
) -> tuple[Predictor, History]:
    """Train a tree while its gates harden. Each starts soft and unpruned, at its old boundary."""
    tree = numpy_tree(predictor)
    weight = tree.weight * tree.terms
    scale = np.float32(GATE_NORM) / np.maximum(np.linalg.norm(weight, axis=0), np.float32(1e-9))
    unpruned = {"terms": np.ones_like(tree.terms), "forced": np.zeros_like(tree.forced)}
    tree = tree.replace(weight=weight * scale, bias=tree.bias * scale, **unpruned)
    penalties = TreePenalties(settings.balance, settings.sparsity, BETA, BETA * _HARDENING)
    predictor = predictor.with_parameters({"output": tree})
    return fit_predictor(predictor, loss, examples, held_out, config, rng, penalties)
