"""An exported policy takes any number of items."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import tropism
from tests.set_support import LARGEST, Largest, Plant, scrambled_agent


def feed_for(observation, info):
    """Build the inputs as docs/export.md describes them."""
    jobs, (nodes, edges, links) = observation["jobs"], observation["machines"]
    pairs = np.ones((13, 5), bool)
    (given,) = info["action_mask"].values()
    pairs[: len(given), : given.shape[1]] = given
    index, order = observation["order"]
    sets = {
        "jobs": {
            "jobs.due": np.float64([job["due"] for job in jobs]),
            "jobs.kind": np.int64([job["kind"] for job in jobs]),
            "jobs.size": np.float32([job["size"] for job in jobs]).reshape(-1, 2),
        },
        "jobs.steps": {"jobs.steps": np.float32([x for job in jobs for x in job["steps"]])},
        "machines": {"machines.nodes": nodes},
        "machines.edges": {"machines.edges": edges},
        "note": {"note": np.int64(["abc".index(x) for x in observation["note"]])},
        "order.0": {"order.0": np.int64([order] * (index == 0))},
        "order.1": {"order.1": np.float32([order] * index).reshape(-1, 2)},
    }
    feed = {f"observation.{name}": observation[name] for name in ("busy", "clock", "speeds")}
    for name, fields in sets.items():
        feed |= {f"observation.{field}": x for field, x in fields.items()}
        feed[f"count.observation.{name}"] = np.int64(len(next(iter(fields.values()))))
    owners = [i for i, job in enumerate(jobs) for _ in job["steps"]]
    feed["owner.observation.jobs.steps"] = np.int64(owners)
    feed["links.observation.machines.edges"] = links
    feed["action_mask.job,machine"] = pairs.ravel()
    return {name: np.asarray(x)[None] for name, x in feed.items()}


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(network=Plant.DECLARED.replace(recurrent="gru", item_size=16)),
        pytest.param(tropism.DQN(network=Plant.DECLARED, bins=3), marks=pytest.mark.long),
    ],
    ids=["ppo", "dqn"],
)
def test_every_kind_of_set_and_of_pointer(settings, tmp_path):
    policy = scrambled_agent(settings, env := Plant()).policy()
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    for seed in range(25):
        observation, info = env.reset(seed=seed)
        feed = feed_for(observation, info)
        feed |= {"carry": policy.carry[None]} if "next_carry" in names else {}
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        assert outputs["valid"].all()
        for part, expected in policy(observation, info).items():
            np.testing.assert_allclose(outputs[f"action.{part}"][0], expected, atol=1e-4)
    feed["links.observation.machines.edges"] = np.array([[[0, 99]]])
    feed |= {"observation.machines.edges": np.int64([[0]]), "count.observation.machines.edges": [1]}
    assert not session.run(["valid"], feed)[0].any()


def test_one_batch_holds_sets_of_different_sizes(tmp_path):
    policy = scrambled_agent(tropism.PPO(network=LARGEST), Largest()).policy()
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    sizes, counts = np.random.default_rng(0).random((6, 50), np.float32), [1, 7, 40, 0, 41, -1]
    sizes[:2, 7:] = np.nan  # Padding may hold anything.
    feed = {"observation.sizes": sizes, "count.observation.sizes": np.int64(counts)}
    actions, valid = session.run(None, feed)
    assert valid.tolist() == [True] * 3 + [False] * 3
    assert actions[:3].tolist() == [policy({"sizes": sizes[i, : counts[i]]}) for i in range(3)]
    assert all(0 <= action < 40 for action in actions)


def test_items_with_images_and_choices_and_a_stochastic_policy(tmp_path):
    item = spaces.Dict(
        photo=spaces.Box(0, 255, (8, 8), np.uint8), tags=spaces.MultiDiscrete([2, 3])
    )
    network = tropism.Network(pointers={"action": "observation"}, item_size=4)
    agent = tropism.Agent(tropism.PPO(network=network), spaces.Sequence(item), spaces.Discrete(9))
    agent.policy(deterministic=False).export(tmp_path / "policy.onnx")  # It verifies the file.
    inputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()
    assert {x.name: x.shape for x in inputs}["observation.photo"] == [
        "batch",
        "items.observation",
        8,
        8,
    ]
