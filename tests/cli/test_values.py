"""Values as people type them after --set and --env-arg, and in settings files."""

import json
import math
from pathlib import Path
from typing import Literal

import gymnasium
import pytest

from tropism import DQN, PPO, Cosine, Linear, Network, SoftTree, TropismError, TropismWarning
from tropism.cli.config_files import apply_assignments, read_settings
from tropism.cli.env_arguments import read_env_args
from tropism.core.settings import flatten_settings
from tropism.utils.literals import read_value
from tropism.utils.settings_files import read_file

PLANT = f"{__name__}:Plant"
AMBIGUOUS = ["1.10", "12#ab", "12e3", "1_2", "0x10", "0,5", "007", "true", "[1]", " a ", "none", ""]


class Base(gymnasium.Env):
    def __init__(self, inherited: str = ""):
        pass


class Plant(Base):
    def __init__(
        self,
        annotated: str,
        postponed: "Path | str",
        choice: Literal["1.10", "2"],
        unknowable: "Missing" = "v1",
        default="v1",
        optional: str | None = None,
        gain=1.0,
        sizes=(1, 2),
        fast=False,
        **more,
    ):
        pass


def given(assignment, env=PLANT, saved=None):
    (value,) = read_env_args(env, [assignment], saved).values()
    return value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-3", -3),
        ("1_000_000", 10**6),
        ("1e+03", 1000.0),
        ("-inf", -math.inf),
        ("NULL", None),
        ("'42'", "42"),
        (r"'C:\new'", r"C:\new"),
        (r'"\u6d41\n"', "流\n"),
        ("8, 4", (8, 4)),
        ("8,", (8,)),
        ("[(1, 2.5), [], ['a', True],]", [(1, 2.5), [], ["a", True]]),
        ("{a=1, \"b.c\": {2: false}, 'd'=None}", {"a": 1, "b.c": {2: False}, "d": None}),
    ],
)
def test_literals(text, value):
    assert repr(read_value(text)) == repr(value)


@pytest.mark.parametrize(
    "text",
    [
        *["12#ab", "1_2", "0x10", "007", "1 2", "1.2.3", "1e999", "2024-01-02", "1+2", "a,b", ","],
        *["[1", "[1]]", "[1 2]", "{a=1, a=2}", "{1}", "'a' 'b'", "1\nx = 2", "f(1)", "١٢"],
        *["{a=", "{=", pytest.param("[" * 10**4, id="deep"), pytest.param("9" * 10**4, id="long")],
    ],
)
def test_text_that_is_not_wholly_a_literal_stays_as_it_is(text):
    assert read_value(text) == text


@pytest.mark.parametrize(
    "name", ["annotated", "postponed", "choice", "unknowable", "default", "inherited"]
)
def test_a_text_parameter_gets_its_value_as_typed(name):
    assert [given(f"{name}={text}") for text in AMBIGUOUS] == AMBIGUOUS


def test_types_come_from_a_registered_id_and_from_saved_arguments(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Plant-v3", PLANT, kwargs={"site": "a"})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert given("default=1.10", "Plant-v3") == given("site=1.10", "Plant") == "1.10"
    assert given("g=9.80", "Pendulum-v1") == 9.8
    assert given("a.b-c=1.10", None, {"a": {"b-c": "1.9"}}) == {"b-c": "1.10"}


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("default='42'", "42"),
        ("optional=None", None),
        ("optional=12", "12"),
        ("gain=1.10", 1.1),
        ("gain=12e3", 12000.0),
        ("gain=0x10", 16),
        ("gain=007", 7),
        ("gain=auto", "auto"),
        ("sizes=0,5", (0, 5)),
        ("fast=no", False),
        ("other=1e-3", 0.001),
        ("other=10.0", 10.0),
        ("other=1,2,3", (1, 2, 3)),
        ("other=0x10", "0x10"),
        ("other=12#ab", "12#ab"),
    ],
)
def test_other_parameters_get_their_own_type(assignment, value):
    assert repr(given(assignment)) == repr(value)


@pytest.mark.parametrize(
    "assignment", ["gain=0,5", "other=0,5", "other=1,000,000", "gain=12#ab", "fast=maybe"]
)
def test_an_ambiguous_argument_is_refused(assignment):
    with pytest.raises(TropismError, match=f"--env-arg {assignment.split('=')[0]} "):
        given(assignment)


@pytest.mark.parametrize("text", ["1.10", "12e3", "+4912"])
def test_a_spelling_that_is_lost_for_a_parameter_of_no_known_type_is_reported(text):
    with pytest.warns(TropismWarning, match="other was read as a number"):
        assert given(f"other={text}") == float(text)


@pytest.mark.parametrize(
    "text",
    ["Linear(1e-3, 1e-4)", "tropism.Linear(1e-3, end=1e-4)", "linear(0.001, 0.0001, None)"],
)
def test_a_schedule_as_python_writes_it(text):
    expected = PPO(learning_rate=Linear(1e-3, 1e-4))
    assert (
        PPO(**apply_assignments({}, [f"learning_rate={text}"]))
        == PPO(learning_rate=text)
        == expected
    )


@pytest.mark.parametrize("network", [Network(8, recurrent="gru"), SoftTree(depth=2)])
def test_printed_settings_are_read_back(network):
    settings = DQN(learning_rate=Cosine(0.00123456789, 0, 10**6), network=network)
    printed = [
        [f"{name}={text}" for name, text in flatten_settings(settings.to_json())],
        [f"{name} = {json.dumps(value)}" for name, value in settings.to_json().items()],
        [f"{name}={getattr(settings, name)!r}" for name in settings.to_json()],
    ]
    for assignments in printed:
        assert DQN(**apply_assignments({}, assignments)) == settings


def test_the_key_of_a_mapping_keeps_its_dots_and_dashes():
    saved = {"network": {"missing": {"tank-a.flow": 1}}}
    changed = apply_assignments(
        saved, ["network.missing.tank-a.flow=-9999", "network.layer-norm=true"]
    )
    assert changed == {"network": {"missing": {"tank-a.flow": -9999}, "layer_norm": True}}


def test_codes_for_missing_readings_in_every_form(tmp_path):
    (tmp_path / "a.toml").write_text("[network.missing]\nsensors.flow = -9999\ncustom = nan")
    expected = PPO(network=Network(missing={"sensors.flow": -9999, "custom": None}))
    forms = [
        (tmp_path / "a.toml", []),
        (None, ['network.missing={"sensors.flow": -9999, "custom": NaN}']),
        (None, ["network.missing.sensors.flow=-9999", "network.missing.custom=none"]),
        (None, [f"network={expected.network!r}"]),
    ]
    for config, changes in forms:
        assert read_settings(config, changes, {})[0] == expected


@pytest.mark.parametrize("name", ["steps", "rollout_steps"])
def test_a_point_that_may_separate_thousands_is_refused_in_a_whole_number(name, tmp_path):
    (tmp_path / "a.toml").write_text(f"{name} = 100.000")
    (tmp_path / "a.json").write_text(f'{{"{name}": 100.000}}')
    for config, changes in [("a.toml", []), ("a.json", []), (None, [f"{name}=100.000"])]:
        with pytest.raises(TropismError, match="separate thousands"):
            read_settings(config and tmp_path / config, changes, {"steps": None})
    assert read_settings(None, ["max_grad_norm=10.000"], {})[0].max_grad_norm == 10


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "# discount = 0.9\n", r"a\.toml holds no settings"),
        ("a.json", '{"network": {"hidden": 1, "hidden": 2}}', r"a\.json.*'hidden' is given twice"),
        pytest.param("a.toml", "a . 'b'.\"c\"." * 50_000 + "a = 1", "levels of nesting", id="deep"),
    ],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(TropismError, match=message):
        read_file(tmp_path / name)
