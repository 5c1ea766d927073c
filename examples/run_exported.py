"""Plays Dispatch with an exported policy: `python run_exported.py policy.onnx`.

It needs only NumPy, Gymnasium and ONNX Runtime.
"""

import sys

import numpy as np
import onnxruntime
from applied_tasks import Dispatch

session = onnxruntime.InferenceSession(sys.argv[1])
output_names = [output.name for output in session.get_outputs()]
memory = {x.name: np.zeros((1, x.shape[1]), "f") for x in session.get_inputs() if x.name == "carry"}


def inputs(value, name="observation"):
    """Each field under its dotted name, as a batch of one."""
    if not isinstance(value, dict):
        return {name: np.asarray(value)[None]}
    return {k: x for key, part in value.items() for k, x in inputs(part, f"{name}.{key}").items()}


env, returns = Dispatch(), np.zeros(100)
for episode in range(len(returns)):
    observation, _ = env.reset(seed=episode)
    carry, done = memory, False
    while not done:
        results = session.run(None, inputs(observation) | carry)
        outputs = dict(zip(output_names, results, strict=True))
        carry = {"carry": outputs["next_carry"]} if carry else {}
        action = {name: outputs[f"action.{name}"][0] for name in env.action_space}
        observation, reward, terminated, truncated, _ = env.step(action)
        returns[episode] += reward
        done = terminated or truncated
print(f"Mean return: {returns.mean():.3f}")
