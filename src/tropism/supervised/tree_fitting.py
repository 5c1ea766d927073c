"""Fits a tree in stages: soft gates harden, the needless go, and what is left is fitted again."""

import dataclasses
import math

import numpy as np

from tropism.nn.network import SoftTree
from tropism.nn.tree import BETA, GATE_NORM
from tropism.supervised.penalties import TreePenalties
from tropism.supervised.predictor import Examples, Loss, Predictor
from tropism.supervised.pruning import pruned, simplified, tree_of
from tropism.supervised.trainer import FitConfig, History, fit_predictor

_HARDENING = 5.0
"""Beta grows by this factor."""
_CHANGED_ANSWERS = 0.002
"""Terms go while that changes at most this share, plus `sparsity` / 4, of a gate's answers."""


def train(
    predictor: Predictor,
    settings: object,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    descent: FitConfig,
    random: np.random.Generator,
) -> tuple[Predictor, History]:
    """`descend`, with all the stages if the settings are a tree's."""
    if not isinstance(settings, SoftTree):
        return fit_predictor(predictor, loss, examples, held_out, descent, random)
    predictor, history = harden(predictor, settings, loss, examples, held_out, descent, random)
    predictor, more = finish(predictor, settings, loss, examples, held_out, descent, random)
    return predictor, history + more


def harden(
    predictor: Predictor,
    settings: SoftTree,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    descent: FitConfig,
    random: np.random.Generator,
) -> tuple[Predictor, History]:
    """Every gate starts soft, where it stands, however sharp it has been or if it was pruned."""
    tree = tree_of(predictor)
    weight = tree.weight * tree.terms
    scale = np.float32(GATE_NORM) / np.maximum(np.linalg.norm(weight, axis=0), np.float32(1e-9))
    whole = {"terms": np.ones_like(tree.terms), "forced": np.zeros_like(tree.forced)}
    tree = tree.replace(weight=weight * scale, bias=tree.bias * scale, **whole)
    shaping = TreePenalties(settings.balance, settings.sparsity, BETA, BETA * _HARDENING)
    predictor = predictor.with_parameters({"output": tree})
    return fit_predictor(predictor, loss, examples, held_out, descent, random, shaping)


def finish(
    predictor: Predictor,
    settings: SoftTree,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    descent: FitConfig,
    random: np.random.Generator,
) -> tuple[Predictor, History]:
    """Prune, drop terms, fit for a quarter as long without penalties, and prune again."""
    predictor = pruned(predictor, loss, examples, settings.max_leaves)
    predictor = simplified(predictor, examples, _CHANGED_ANSWERS + min(settings.sparsity / 4, 0.05))
    epochs, rate = math.ceil(descent.epochs / 4), descent.learning_rate / 2
    shaping = TreePenalties(0.0, 0.0, BETA * _HARDENING / 2, BETA * _HARDENING * 2)
    descent = dataclasses.replace(descent, epochs=epochs, learning_rate=rate)
    predictor, history = fit_predictor(
        predictor, loss, examples, held_out, descent, random, shaping
    )
    return pruned(predictor, loss, examples, settings.max_leaves), history
