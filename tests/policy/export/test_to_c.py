"""Exported C, built strictly and played beside its policy. Only its header is relied on."""

import re
import shutil
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from applied_tasks import Thermostat
from gymnasium import spaces
from hypothesis import strategies as st

import tropism
from tests import strategies
from tests.c_support import COMPILERS, STRICT, CPolicy, call, load, needs_a_compiler
from tests.set_support import LARGEST, Largest, Plant, scrambled_agent
from tests.support import SMALL, Scripted, Tangle, scrambled
from tropism.backends import c_scalars
from tropism.envs.compiled.base import AsGymnasium
from tropism.policy.export import c_compiler
from tropism.policy.export.c_interface import identifier, quoted
from tropism.spaces.actions import ActionSpace
from tropism.spaces.masks import split_mask
from tropism.spaces.space import Space

pytestmark = needs_a_compiler


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.c"


def sampled(observation_space, action_space):
    random = tropism.random_policy(spaces.Discrete(2), observation_space)
    sizes = {"observation_space": observation_space, "action_space": action_space}
    return Scripted(lambda t: random(0), length=8, **sizes)


def assert_same_in_c(policy, env, file):
    """Play whole episodes: choices are equal, and numbers are within 1e-4 of their range."""
    policy.export(file)
    c, space, actions = CPolicy(file), Space(env.observation_space), ActionSpace(env.action_space)
    assert c.self_test() == 1
    for seed in range(3):
        (observation, info), done, _ = env.reset(seed=seed), policy.reset(), c.reset()
        while not done:
            fields = dict(
                zip([x.name for x in space.leaves], space.split(observation), strict=True)
            )
            for name, flags in split_mask(actions, info.get("action_mask")).items():
                fields[name.replace("action", "action_mask", 1)] = flags
            found, valid = c(**{c.members[name]: x for name, x in fields.items()})
            assert valid == 1
            action = policy(observation, info)
            for leaf, wanted in zip(actions.leaves, actions.split(action), strict=True):
                ours, span = found[c.members[leaf.name]], 0
                assert ours.astype(leaf.dtype) in leaf.space
                if leaf.continuous:
                    span = leaf.space.high.astype(float) - leaf.space.low if leaf.bounded else 2
                    span += 10 * abs(ours.astype(float)) * (leaf.dtype == np.float16)
                assert np.all(abs(np.asarray(wanted, float) - ours) <= 1e-4 * span), leaf.name
            observation, _, *ends, info = env.step(action)
            done = any(ends)
    return c


def test_the_interface(file):
    env = AsGymnasium(Tangle())
    network = tropism.Network(hidden=(8,), recurrent="lstm", recurrent_size=4)
    c = assert_same_in_c(scrambled(tropism.PPO(network=network), env), env, file)
    assert re.findall(r"^    (.*?);", c.header, re.MULTILINE) == [
        *("signed char flags[2][2]", "long gears[2][1]", "float sensors_0[2]", "long sensors_1"),
        *("unsigned char action_mask_gears[5]", "unsigned char action_mask_rest_1[2]"),
        "unsigned char action_mask_tool[3]",
        *("long gears[2]", "float rest_0[2]", "signed char rest_1[2]", "long tool"),
        "float carry[8]",
    ]
    text = file.read_text() + c.header
    assert re.findall(r"#include (.*)", text) == ["<math.h>", '"policy.h"']
    assert not re.search(r"\b(double|while|goto)\b", text)
    call(
        COMPILERS[0], *STRICT, "-Wdouble-promotion", "-fno-pic", "-c", file, "-o", file.parent / "o"
    )
    symbols = [line.split()[-2:] for line in call("nm", file.parent / "o").splitlines()]
    assert {kind.lower() for kind, _ in symbols} <= {"t", "r", "u"}  # No variable is writable.
    assert {name for kind, name in symbols if kind == "U"} <= {"expf", "memset", "__stack_chk_fail"}


networks = st.one_of(
    st.builds(
        tropism.Network,
        hidden=st.sampled_from([(), (5,), (8, 3)]),
        activation=st.sampled_from(sorted(tropism.nn.layers.ACTIVATIONS)),
        layer_norm=st.booleans(),
        recurrent=st.sampled_from([None, "gru", "lstm"]),
        recurrent_size=st.just(3),
    ),
    st.builds(tropism.SoftTree, depth=st.integers(1, 3), linear_leaves=st.booleans()),
)


@pytest.mark.slow
@hypothesis.settings(max_examples=12, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(strategies.nested_spaces, strategies.nested_spaces, networks)
def test_any_space_and_network(file, observations, actions, network):
    env = sampled(observations, actions)
    assert_same_in_c(scrambled(tropism.PPO(network=network), env), env, file)


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(distribution="beta", max_action_change=0.1),
        tropism.SAC(network=SMALL),
        tropism.DQN(network=SMALL, bins=5),
    ],
    ids=["beta with a rate limit", "sac", "dqn"],
)
def test_raw_kelvins_and_pascals(settings, file):
    assert_same_in_c(scrambled(settings, Thermostat()), Thermostat(), file)


def test_an_image(file):
    env = sampled(spaces.Box(0, 255, (2, 14, 15), np.uint8), spaces.Box(-5, 5, (2,)))
    assert_same_in_c(scrambled(tropism.PPO(network=SMALL), env, spread=0.05), env, file)


def test_only_a_large_offset_gets_a_double_and_missing_readings_are_read(file):
    anything = spaces.Box(-np.inf, np.inf, (), np.float64)
    space = spaces.Dict(clock=anything, flow=anything, count=spaces.Box(0, 2**40, (), np.int64))

    def observe(t):
        t += env.np_random.integers(4)
        flow = [0.5, -9999, np.nan, -0.5][t % 4]
        return {"clock": 1.7e9 + t / 2, "count": 2**39 + t, "flow": flow}

    actions = spaces.Dict(
        due=spaces.Box(1.7e9, 1.7e9 + 10, (), np.float64), gain=spaces.Box(0.1, 0.3, (), np.float64)
    )
    env = Scripted(observe, length=8, observation_space=space, action_space=actions)
    policy = scrambled(tropism.PPO(network=SMALL.replace(missing={"flow": -9999})), env)
    members = re.findall(r"^    (.*?);", assert_same_in_c(policy, env, file).header, re.MULTILINE)
    assert members[:5] == [
        "double clock",
        "long long count",
        "float flow",
        "double due",
        "float gain",
    ]


def test_any_input_gives_a_legal_action_and_bad_input_is_flagged(file):
    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(2, start=1))
    actions = spaces.Dict(gain=spaces.Box(0.1, 0.3, (), np.float64), tool=spaces.Discrete(3))
    env = sampled(space, actions)
    env.inform = lambda t: {"action_mask": {"tool": [1, 1, 1]}}
    network = tropism.Network(hidden=(8,), recurrent="gru", recurrent_size=2)
    scrambled(tropism.PPO(network=network), env, spread=3).export(file)
    c, good = CPolicy(file), {"x": [0, 0.5], "gear": 1, "action_mask_tool": [0, 0, 255]}
    assert c(**good)[1] == 1
    for bad in {"x": [np.nan, 0]}, {"x": [0, 3e30]}, {"gear": 0}, {"gear": -sys.maxsize - 1}:
        action, valid = c(**good | bad)
        assert (action["tool"], valid) == (2, 0)
    assert c(**good | {"action_mask_tool": [0, 0, 0]})[1] == 0
    rng, gains = np.random.default_rng(0), set()
    for _ in range(500):  # Any bytes at all, in the memory too.
        for struct in c.input, c.state:
            struct[...] = np.frombuffer(rng.bytes(struct.itemsize), struct.dtype)[0]
        action, _ = c(action_mask_tool=[0, 1, 0])
        assert action["tool"] == 1
        gains.add(float(action["gain"]))
    assert 0.1 <= min(gains) < 0.1001
    assert 0.2999 < max(gains) <= 0.3  # The float nearest to 0.3 is above it.


@pytest.mark.slow
@pytest.mark.long
def test_every_kind_of_set_and_of_pointer(file):
    network = Plant.DECLARED.replace(recurrent="gru", recurrent_size=8, item_size=8)
    policy = scrambled_agent(tropism.PPO(network=network), env := Plant()).policy()
    with pytest.raises(tropism.TropismError, match=r"jobs\.steps, .* can have any number"):
        policy.export(file)
    with pytest.raises(tropism.TropismError, match=r"Did you mean 'jobs\.steps'"):
        policy.export(file, max_items={"job.steps": 3})
    policy.export(file, max_items={"jobs.steps": 60, "machines.edges": 30})
    c = CPolicy(file)
    assert (c.sizes["POLICY_MAX_JOBS"], c.sizes["POLICY_MAX_JOBS_STEPS"]) == ("12", "60")
    for seed in range(25):
        observation, info = env.reset(seed=seed)
        jobs, (nodes, edges, links) = observation["jobs"], observation["machines"]
        (given,), pairs = info["action_mask"].values(), np.ones((13, 5), bool)
        pairs[: len(given), : given.shape[1]] = given
        (index, order), steps = observation["order"], [x for job in jobs for x in job["steps"]]
        action, valid = c(
            **{name: observation[name] for name in ("busy", "clock", "speeds")},
            **{f"jobs_{name}": [job[name] for job in jobs] for name in ("due", "kind")},
            **{f"order_{index}": [order], f"order_{index}_count": 1, f"order_{1 - index}_count": 0},
            jobs_size=np.reshape([job["size"] for job in jobs], (-1, 2)),
            jobs_count=len(jobs),
            jobs_steps=steps,
            jobs_steps_count=len(steps),
            jobs_steps_owner=[i for i, job in enumerate(jobs) for _ in job["steps"]],
            machines_nodes=nodes,
            machines_count=len(nodes),
            machines_edges=edges,
            machines_edges_links=links,
            machines_edges_count=len(links),
            note=["abc".index(x) for x in observation["note"]],
            note_count=len(observation["note"]),
            action_mask_job_machine=pairs.ravel(),
        )
        assert valid == 1
        for part, expected in policy(observation, info).items():
            np.testing.assert_allclose(action[part], expected, atol=1e-4)
    assert c(machines_edges_links=[[0, 99]], machines_edges_count=1)[1] == 0


def test_a_set_is_read_up_to_its_stated_size(file):
    policy = scrambled_agent(tropism.PPO(network=LARGEST), Largest()).policy()
    policy.export(file, max_items=20)
    c, sizes = CPolicy(file), np.random.default_rng(0).random(20, np.float32)
    for count in 1, 7, 20:
        action, valid = c(sizes=np.where(np.arange(20) < count, sizes, np.nan), sizes_count=count)
        assert (action["action"], valid) == (policy({"sizes": sizes[:count]}), 1)
    for count in 0, 21, -1:
        action, valid = c(sizes_count=count)
        assert valid == 0
        assert 0 <= action["action"] < 20
    with pytest.raises(tropism.TropismError, match="max_items is for C"):
        policy.export(file.with_suffix(".onnx"), max_items=20)


def test_too_much_stack_is_refused(file):
    agent = tropism.Agent(tropism.PPO(), spaces.Sequence(spaces.Box(0, 1, ())), spaces.Discrete(2))
    with pytest.raises(tropism.TropismError, match=r"Bytes of stack in C.*Lower max_items"):
        agent.policy().export(file, max_items=50_000)


def test_a_policy_that_samples_takes_its_noise(file):
    agent = tropism.Agent(tropism.PPO(initial_std=0.1), spaces.Discrete(2), spaces.Box(-2, 2, ()))
    agent.policy(deterministic=False).export(file)
    c, noise = CPolicy(file), np.random.default_rng(0).uniform(1e-6, 1, (4000, 2))
    torque = np.array([c(noise=x)[0]["action"] for x in noise])
    assert (torque.mean(), torque.std()) == pytest.approx((0, 0.2), abs=0.02)


def test_any_names_of_fields_and_of_the_file(tmp_path):
    names = ["int", "class", "NAN", "M_PI", "linux", "2nd", "T (°C)", "θ", "a b", "a_b", "a-b", "_"]
    names += ["*/ #error no /*", "??/\n", "x" * 99, "x" * 99 + "y", "MY_PLANT_H", "noise", "\\"]
    space = spaces.Dict([(name, spaces.Box(-1, 1, ())) for name in names])
    agent = tropism.Agent(tropism.PPO(network=SMALL), space, space)
    agent.policy(deterministic=False).export(file := tmp_path / "my plant.c")
    c = CPolicy(file, "my_plant")
    assert [c.members[f"observation.{name}"] for name in names[:11]] == [
        *("int_", "class_", "NAN_", "M_PI_", "linux_", "observation_2nd", "T_C", "u03b8"),
        *("a_b_2", "a_b", "a_b_3"),
    ]
    assert {f"action.{name}" for name in names} <= c.members.keys()
    (tmp_path / "user.cpp").write_text('#include <math.h>\n#include "my plant.h"\n')
    call(COMPILERS[0], "-fsyntax-only", "-Wall", "-Werror", tmp_path / "user.cpp")


@hypothesis.given(st.text())
def test_any_text_gives_an_identifier_and_stays_in_its_comment(text):
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,62}", identifier(text))
    assert re.fullmatch(r'"[ -)+->@-~]*"', quoted(text))


@pytest.fixture
def simple():
    return scrambled(tropism.PPO(network=SMALL), Thermostat())


def test_the_self_test_notices_a_changed_weight_and_fast_math_is_refused(simple, file):
    simple.export(file)
    with pytest.raises(AssertionError, match="remove the checks for NaN"):
        load(file, "-ffast-math")
    assert not hasattr(load(file, "-DPOLICY_NO_SELF_TEST"), "policy_self_test")
    file.write_text(file.read_text().replace("0.13446793f", "0.23446793f"))
    assert load(file).policy_self_test() == 0


def test_a_wrong_translation_is_not_written(simple, file, monkeypatch):
    simple.export(file)
    earlier = {x: x.read_text() for x in file.parent.iterdir()}
    monkeypatch.setitem(c_scalars._ARITHMETIC, "sub", "+")
    with pytest.raises(tropism.TropismError, match="differs from the policy's"):
        simple.export(file)
    assert {x: x.read_text() for x in file.parent.iterdir()} == earlier


@pytest.mark.parametrize("suffix", [".c", ".h"])
def test_a_file_of_the_users_is_not_replaced(simple, file, suffix):
    simple.export(file)
    simple.export(file)
    file.with_suffix(suffix).write_text("int mine;")
    with pytest.raises(tropism.TropismError, match="which Tropism did not write"):
        simple.export(file)
    for name in "policy.h", "policy.st", 'a".c':
        with pytest.raises(tropism.TropismError, match="name"):
            simple.export(file.with_name(name))
    assert file.with_suffix(suffix).read_text() == "int mine;"


def test_it_needs_neither_onnx_nor_a_compiler_and_says_what_it_could_not_check(
    simple, file, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        patch.setenv("PATH", "")
        assert c_compiler.find() is None
        with pytest.warns(tropism.TropismWarning, match="No C compiler.*policy_self_test"):
            simple.export(file)
    assert load(file).policy_self_test() == 1


def test_the_example_of_the_manual_builds(file):
    box = spaces.Box(-2, 2, (1,))
    tropism.Agent(tropism.PPO(), spaces.Box(-8, 8, (3,)), box).policy().export(file)
    page = (Path(__file__).parents[3] / "docs" / "c.md").read_text()
    (example := file.with_name("user.c")).write_text(
        re.search(r"```c\n(.*?)```", page, re.DOTALL)[1]
    )
    assert load(file, example).start() == 1


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="It needs gcc-arm-none-eabi and qemu-system-arm.",
)
def test_a_cortex_m4_passes_the_self_test_under_qemu(file):
    from cortex_m4.run import run_self_test

    env = AsGymnasium(Tangle())
    network = tropism.Network(hidden=(8,), recurrent="lstm", recurrent_size=4)
    scrambled(tropism.PPO(network=network), env).export(file := file.with_name("motor.c"))
    assert run_self_test(file).passed
    file.write_text(file.read_text().replace("0.13446793f", "0.93446793f"))
    assert not run_self_test(file).passed
