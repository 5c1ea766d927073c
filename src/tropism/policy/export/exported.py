"""Runs an exported file as a policy, so that what is deployed is also what is measured."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tropism.core.types import HostArray
from tropism.nn.network import Network
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import MASK_KEY, Space
from tropism.spaces.validation import CheckedObservation, read_observation
from tropism.utils.errors import TropismError


class ExportedPolicy:
    """Takes raw observations and returns actions, as a `Policy` does, through ONNX Runtime."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            entries = self._session.get_modelmeta().custom_metadata_map.items()
            saved = {name: json.loads(text) for name, text in entries}
            spaces = [space_from_json(saved[x]) for x in ("observation_space", "action_space")]
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise TropismError(f"{path} is not a policy that Tropism exported: {error!r}") from None
        problem = Problem(Space(spaces[0]), ActionSpace(spaces[1]), 1)
        self.problem = Network(**saved.get("reading", {})).read(problem)
        self._masked, self._rng = saved["masked"], np.random.default_rng(0)
        self._inputs = {x.name: x.shape for x in self._session.get_inputs()}
        self._outputs = [x.name for x in self._session.get_outputs()]
        self.reset()

    def reset(self) -> None:
        self._carry = np.zeros(self._inputs.get("carry", [0, 0])[1], np.float32)

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        checked = read_observation(self.problem, observation, info, None, self._masked)
        feed = {**self._fields(observation, checked), **self._masks(checked), "carry": self._carry}
        if "noise" in self._inputs:
            feed["noise"] = self._rng.random(self._inputs["noise"][1], np.float32) + 2.0**-26
        results = self._session.run(None, {x: np.asarray(feed[x])[None] for x in self._inputs})
        outputs = {name: x[0] for name, x in zip(self._outputs, results, strict=True)}
        self._carry, actions = outputs.get("next_carry", self._carry), self.problem.actions
        pair = [outputs[name] for name in actions.joint]
        return actions.join(outputs.get(leaf.name, pair) for leaf in actions.leaves)

    def _fields(self, observation: Any, checked: CheckedObservation) -> dict[str, HostArray]:
        space, feed = self.problem.observations, {}
        for leaf, part in zip(space.leaves, space.split(observation), strict=True):
            if not leaf.tables:
                feed[leaf.name] = _as_input(leaf, leaf.to_array(part, np))
        stored = space.fields(checked.fields)
        for name, table in space.tables.items():
            fields, present, indices = table.unpack(stored)
            feed[f"count.{name}"] = np.array(len(present), np.int64)
            feed |= {
                x.name: _as_input(x, x.as_floats(np.asarray(fields[x.name]))) for x in table.leaves
            }
            if "owner" in indices:
                feed[f"owner.{name}"] = np.asarray(indices["owner"], np.int64)
            elif indices:
                feed[f"links.{name}"] = np.stack([*indices.values()], 1, dtype=np.int64)
        return feed

    def _masks(self, checked: CheckedObservation) -> dict[str, HostArray]:
        actions, mask = self.problem.actions, checked.mask
        pieces = zip(actions.leaves, actions.mask_slices, strict=True)
        names = {MASK_KEY + leaf.name.removeprefix(actions.name): at for leaf, at in pieces}
        return {} if mask is None else {name: mask[at] for name, at in names.items()}


def _as_input(leaf: Any, values: Any) -> HostArray:
    """Cast values to the input's dtype. In one of integers, a missing reading is its code."""
    if leaf.missing is not None and leaf.dtype.kind != "f":
        values = np.where(np.isnan(values), leaf.missing, values)
    return values.astype(leaf.dtype)
