"""Runs the examples in the docs: Python blocks, and the `tropism` commands of shell blocks."""

import dataclasses
import importlib
import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import pytest

import tropism
from tropism import cli
from tropism.algorithms import CATALOG

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: title=\"(\S+)\")?\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {"suites.md": ("envpool", "jumanji"), "fmu.md": ("fmpy",)}
"""The packages that a page's examples import, beyond those for development."""


def has_examples(page):
    return "```python" in page.read_text() or "\ntropism " in page.read_text()


def marked(page):
    first = page.name in ("getting-started.md", "environments.md", "tensorforce.md")
    return pytest.param(page, marks=() if first else pytest.mark.long, id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("page", [marked(page) for page in PAGES if has_examples(page)])
@pytest.mark.filterwarnings("ignore:The agent has learned nothing yet")
@pytest.mark.filterwarnings("ignore:The limit of")
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")  # In gym-electric-motor.
@pytest.mark.filterwarnings("ignore:.*precision lowered")  # In EnvPool.
@pytest.mark.filterwarnings("ignore:Training ended far below its peak")
def test_examples_run(page, tmp_path, monkeypatch):
    """With budgets cut short: the benchmarks and other tests show that the full ones learn."""
    for package in NEEDS.get(page.name, ()):
        pytest.importorskip(package)
    if page.name == "fmu.md":
        importlib.import_module("tests.envs.fmu.build").copy_heater(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def shortened(train):
        return lambda *a, steps, **k: train(*a, steps=min(steps, 1000), **k)

    def few_episodes(compare):
        return lambda *a, **k: compare(*a, **{**k, "episodes": 3})

    for name in ("train", "train_many", "tune"):
        monkeypatch.setattr(tropism, name, shortened(getattr(tropism, name)))
    for name in ("compare", "sweep", "report"):
        monkeypatch.setattr(tropism, name, few_episodes(getattr(tropism, name)))
    for name in ("_ROUNDS", "_STEPS", "_LAST_STEPS", "_CRITIC_STEPS"):
        monkeypatch.setattr(importlib.import_module("tropism.imitation.distill"), name, 3)
    for name in ("_STEPS", "_CRITIC_STEPS"):
        monkeypatch.setattr(importlib.import_module("tropism.imitation.imitate"), name, 30)
    names, ran = {}, 0
    for number, (language, title, code) in enumerate(BLOCK.findall(page.read_text())):
        file = tmp_path / (title or f"example_{number}.py")
        file.write_text(code)
        if language == "python":
            names = runpy.run_path(str(file), names)
            ran += 1
        commands = code.replace("\\\n", "") if language == "sh" else ""
        for line in re.findall(r"^tropism .*", commands, re.MULTILINE):
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as stopped:
                cli.main()
            assert stopped.value.code == 0, line
            ran += 1
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_architecture_names_files_and_classes_that_exist():
    page, source = (ROOT / "docs" / "architecture.md").read_text(), ROOT / "src" / "tropism"
    for path in re.findall(r"`([\w/]+\.py)`", page):
        assert (source / path).exists() or (ROOT / path).exists(), path
    code = "".join(file.read_text("utf-8") for file in source.rglob("*.py"))
    for name, member in re.findall(r"`([A-Z]\w+)(?:\.(\w+))?`", page):
        assert re.search(rf"^(class )?{name}\b", code, re.MULTILINE), name
        assert not member or re.search(rf"(def |self\.){member}\b", code), member


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: tropism\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert set(listed) == set(dir(tropism)) - {"__version__", "extend", "optim"}


@pytest.mark.parametrize("kind", [*CATALOG.values(), tropism.Network, tropism.SoftTree])
def test_every_setting_is_documented(kind):
    manual = "".join(page.read_text() for page in PAGES)
    docstrings = "".join(base.__doc__ or "" for base in kind.__mro__)
    comparison = (ROOT / "docs" / "stable-baselines3.md").read_text()
    for field in dataclasses.fields(kind):
        assert re.search(rf"`(network\.)?{field.name}\b", comparison) or kind is tropism.SoftTree
        assert f"`{field.name}`" in manual
        assert f"{field.name}:" in docstrings
