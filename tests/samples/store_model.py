"""Stores a sample of a saved `Model`, with the Tropism that is installed.

    python -m tests.samples.store_model tests/samples/model-N

Run it once for each released format.
"""

import json
import sys
from pathlib import Path

import numpy as np

import tropism


def store(folder):
    random = np.random.default_rng(0)
    inputs = {"pressure": random.normal(1e5, 10, 200), "line": random.choice(["a", "b"], 200)}
    flow = 0.1 * (inputs["pressure"] - 1e5) + 5 * (inputs["line"] == "b")
    targets = {"flow": flow, "state": np.where(inputs["pressure"] > 1e5, "high", "low")}
    inputs["pressure"][::10] = -9999
    network = tropism.Network(hidden=(4,), missing={"pressure": -9999})
    model = tropism.fit(network, inputs, targets, epochs=20, learning_rate=0.1)
    model.save(folder / "model.safetensors")
    asked = {"pressure": [99_980, 100_015, -9999], "line": ["a", "b", "b"]}
    found = {name: x.tolist() for name, x in model.predict(asked).items()}
    (folder / "expected.json").write_text(json.dumps({"inputs": asked, **found}) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
