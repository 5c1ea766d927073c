"""Fills the state for one problem with whatever fits from the state for another."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tropism.agent.learner import Learner
from tropism.agent.weight_labels import (
    ACTION,
    MEAN,
    SPREAD,
    Axes,
    Label,
    Labels,
    label_weights,
    option_labels,
    short_index,
)
from tropism.core.types import HostArray
from tropism.data.buffers import join_buffers, split_buffers
from tropism.nn.tree import LEAF_GAIN
from tropism.spaces.actions import ActionSpace
from tropism.storage import naming

Arrays = dict[str, HostArray]
BoundChanges = Mapping[tuple[str, Any], tuple[float, float]]
"""By a continuous element: the factor and the shift from its old scaled values to its new ones."""

_LARGEST_SHIFT = 0.9


class Match(NamedTuple):
    state: Any
    kept: set[str]
    """The names of the fields and of the action's leaves for which weights were kept."""
    unfit: list[str]
    """The names of the weights whose shapes no longer fit."""


def matched_state(old: Learner, new: Learner) -> Match:
    """Return the new learner's state, filled with what fits of the old one's."""
    buffers, fresh = split_buffers(new.initial_state())
    source, pair = split_buffers(old.state)[1], new.problem.actions.pair
    before = {_key(name): x for name, x in naming.name_arrays(source).items()}
    labelled = label_weights(source)
    if pair is not None and pair.name not in (leaf.name for leaf in old.problem.actions.leaves):
        _form_pair(before, labelled, new.problem.actions, pair)
    labels, kept, unfit = label_weights(fresh), set[str](), []
    arrays = {name: np.array(x) for name, x in naming.name_arrays(fresh).items()}
    for name, array in arrays.items():
        key = _key(name)
        if _starts_anew(name, old, new):
            continue
        if key not in before:
            if "/summaries/" in name:  # A new set has no influence on other sets' items yet.
                array[...] = 0
            continue
        axes = labelled.get(key, Axes()), labels.get(key, Axes())
        if not _copy(before[key], array, *axes):
            unfit += [name] if "backbone/" in name else []
        elif "normalizer/" not in name and "log_std/" not in name:
            kept |= {
                x.name for a, b in zip(*axes, strict=True) for x in {*(a or ())} & {*(b or ())}
            }
            kept.update(re.findall(r"/scorers/(.*)/rows/output/", name))
    if old.updates:
        _hide_unseen_inputs(arrays)
    _fold_origins(arrays, labels, new)
    _follow_bounds({_key(name): x for name, x in arrays.items()}, labels, old, new)
    return Match(join_buffers(buffers, naming.fill(fresh, arrays)), kept, unfit)


def _key(name: str) -> str:
    """Give a head's dense layer one name, whether or not it has scorers for items beside it."""
    return name.replace("/output/dense/", "/output/")


def _form_pair(arrays: Arrays, labels: dict[str, Axes], actions: ActionSpace, pair: Any) -> None:
    """Add to an old state the weights with which a new pair is chosen as its halves were.

    A pair's output is the sum of those of its options. Among items, only the first half is kept.
    """
    first, second = (option_labels(actions, half) for half in pair.halves)
    for name in list(arrays):
        outputs = labels.get(name, Axes()).outputs or ()
        if (rows := f"/scorers/{pair.halves[0].name}/rows/") in name:
            renamed = name.replace(rows, f"/scorers/{pair.name}/rows/")
            arrays[renamed], labels[renamed] = arrays[name], labels.get(name, Axes())
        elif not pair.targets and {*outputs} & {*first, *second}:
            column = dict(zip(outputs, np.moveaxis(arrays[name], -1, 0), strict=True))
            zero = 0 * arrays[name][..., 0]
            sums = [column.get(a, zero) + column.get(b, zero) for a in first for b in second]
            arrays[name] = np.concatenate([arrays[name], np.stack(sums, -1)], -1)
            labels[name] = labels[name]._replace(outputs=[*outputs, *option_labels(actions, pair)])


def _starts_anew(name: str, old: Learner, new: Learner) -> bool:
    parts = set(name.split("/"))
    if any(part.endswith("optimizer") for part in parts) or parts & {"table", "novelty", "carry"}:
        return True
    if parts & {"taken", "by_option"}:
        return old.problem.actions != new.problem.actions
    if hasattr(new.algorithm, "model_lead") and parts & {"model", "gradient_steps"}:
        return old.problem != new.problem  # A new model gets its lead again.
    return bool(parts & {"critic_carry", "episode_lengths"})


def _copy(old: HostArray, new: HostArray, old_axes: Axes, new_axes: Axes) -> bool:
    """Copy into `new` the entries whose labels match. Return False if other axes differ.

    A new input gets no weight. A new option of a choice gets the mean weights of the old ones.
    """
    if old.ndim != new.ndim:
        return False
    sources, targets = (list(map(np.arange, x.shape)) for x in (old, new))
    for axis, before, after in zip((0, -1), old_axes, new_axes, strict=True):
        if before is not None and after is not None:
            sources[axis], targets[axis] = _matches(before, after)
    if list(map(len, sources)) != list(map(len, targets)):
        return False
    if new_axes.inputs is not None:
        new[np.setdiff1d(np.arange(len(new)), targets[0])] = new.dtype == bool
    new[np.ix_(*targets)] = old[np.ix_(*sources)]
    kept: dict[Any, list[int]] = {}
    for column in targets[-1].tolist() if new_axes.outputs else ():
        kept.setdefault((new_axes.outputs or ())[column][:2], []).append(column)
    for column, label in enumerate(new_axes.outputs or ()):
        if column not in (siblings := kept.get(label[:2], [column])):
            new[..., column] = new[..., siblings].mean(-1)
    return True


def _matches(before: Labels, after: Labels) -> tuple[HostArray, HostArray]:
    index_of = {label: i for i, label in enumerate(before)}
    pairs = [(index_of[label], i) for i, label in enumerate(after) if label in index_of]
    sources, targets = np.array(pairs, int).reshape(-1, 2).T
    return sources, targets


def _hide_unseen_inputs(arrays: Arrays) -> None:
    """Clip new elements to 0 until they have statistics, so no update meets their raw values."""
    for name, seen in arrays.items():
        if name.endswith("numbers/moments/seen"):
            for end in ("lower", "upper"):
                arrays[name.replace("moments/seen", f"scaling/{end}")][seen == 0] = 0


def _fold_origins(arrays: Arrays, labels: Mapping[str, Axes], new: Learner) -> None:
    """Move the origin into the statistics of each field that no longer needs two floats."""
    wide = {x.name for x in new.problem.observations.all_leaves if x.stored_shape != x.shape}
    for name, origin in arrays.items():
        if name.endswith("numbers/scaling/origin") and name in labels:
            shift = origin * [label.name not in wide for label in labels[name].outputs or ()]
            ends = (f"moments/{end}" for end in ("mean", "least", "most", "lowest", "highest"))
            for other in ("scaling/center", *ends):
                arrays[name.replace("scaling/origin", other)] += shift
            origin -= shift


def bound_changes(old: Learner, new: Learner) -> BoundChanges:
    """Return the changes of the continuous elements that are not given for each item."""
    changes, earlier = {}, old.problem.actions.boxes
    for name, leaf in new.problem.actions.boxes.items():
        if name not in earlier or leaf.targets or not new.algorithm.scale_actions:
            continue
        (center, radius), (old_center, old_radius) = (
            np.atleast_1d(*box.scaling) for box in (leaf, earlier[name])
        )
        for index in set(np.ndindex(center.shape)) & set(np.ndindex(old_center.shape)):
            if radius[index] > 0 and old_radius[index] > 0:
                shift = (old_center[index] - center[index]) / radius[index]
                changes[name, short_index(index)] = old_radius[index] / radius[index], shift
    return {element: change for element, change in changes.items() if change != (1, 0)}


def _follow_bounds(arrays: Arrays, labels: Mapping[str, Axes], old: Learner, new: Learner) -> None:
    """Keep the user's units of continuous actions whose bounds have changed.

    That is exact for a Gaussian and a critic. Behind a tanh, the value and the slope agree at the
    old middle of the range.
    """
    changes, network = bound_changes(old, new), new.algorithm.network
    squashed = getattr(new.algorithm, "distribution", "squashed") == "squashed"
    for name, (inputs, outputs) in labels.items():
        if name not in arrays:
            continue
        for row, _, factor, shift in _changed(inputs, changes, ACTION):
            weight, bias = arrays[name], arrays[name.removesuffix("weight") + "bias"]
            bias -= float(network.critic_action_gain) * weight[row] * shift / factor
            weight[row] /= factor
        for column, label, factor, shift in _changed(outputs, changes, MEAN, SPREAD):
            if squashed:
                shift = min(max(shift, -_LARGEST_SHIFT), _LARGEST_SHIFT)
                factor, shift = factor / (1 - shift**2), math.atanh(shift)
            factor, shift = (1.0, math.log(factor)) if label.role == SPREAD else (factor, shift)
            added = 0 if name.endswith("weight") else shift / (LEAF_GAIN if "leaf_" in name else 1)
            arrays[name][..., column] = factor * arrays[name][..., column] + added


def _changed(
    labels: Labels | None, changes: BoundChanges, *roles: str
) -> list[tuple[int, Label, float, float]]:
    found = ((i, x) for i, x in enumerate(labels or ()) if x.role in roles and x[:2] in changes)
    return [(i, label, *changes[label[:2]]) for i, label in found]
