"""A credential passes through every command, and is in no file and no output."""

import json
import shutil
import traceback
import warnings
from pathlib import Path

import pytest

import tropism
from tests.cli.test_cli import SMALL, run  # noqa: F401
from tropism.drivers.worker_group import WorkerConfig
from tropism.training.config import RunConfig

SECRET = "hunter2"
PLANT = """
import gymnasium as gym

def make(api_key, url, db, price=1, fail_at=None):
    assert api_key.startswith("hunter2") and "hunter2" in url and db["password"] == "hunter2"

    class Plant(gym.Wrapper):
        taken = 0

        def step(self, action):
            self.taken += 1
            if fail_at and self.taken >= fail_at:
                raise ConnectionError(f"{url} refused the key {api_key}")
            return self.env.step(action)

    return Plant(gym.make("CartPole-v1", max_episode_steps=5))
"""
KEYS = f"--env-arg api_key={SECRET} --env-arg url=mqtt://anna:{SECRET}@broker"
KEYS += f" --env-arg db.password={SECRET}"
ENV, FAILING = "guarded:make", "--steps 256 --env-arg fail_at=100"
pytestmark = pytest.mark.slow


@pytest.fixture
def say(run):  # noqa: F811
    """Runs a command, and returns whether it succeeded and all that it said."""
    Path("guarded.py").write_text(PLANT)

    def say(line):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                code, output = run(f"tropism {line}")
            except (ConnectionError, RuntimeError) as error:
                code, output = "".join(traceback.format_exception(error)), ()
        text = "\n".join([str(code), *output, *(str(x.message) for x in caught)])
        assert SECRET not in text
        return code == 0, text

    yield say
    written = [x for x in Path().rglob("*") if x.is_file() and "guarded" not in x.name]
    assert written
    assert [x for x in written if SECRET.encode() in x.read_bytes()] == []


@pytest.mark.long
def test_the_commands_of_one_run(say):
    assert say(f"train {ENV} {SMALL} {KEYS} --env-arg db.host=h --out runs/a")[0]
    assert say(f"train {ENV} {SMALL} {KEYS} --env-arg api_key={SECRET}b --out runs/b")[0]
    assert "withheld" in Path("runs/a/run.json").read_text()
    commands = ["resume runs/a --steps 128", "evaluate runs/a --episodes 1"]
    commands += ["record runs/a --episodes 3 --out data"]
    commands += ["distill runs/a --depth 1 --steps 200 --episodes 1 --out tree"]
    for command in commands:
        assert "If you trust it" in say(f"{command} {KEYS}")[1]
        done, text = say(f"{command} --env {ENV}")
        assert not done
        assert "--env-arg api_key=" in text
    for command in commands:
        assert say(f"{command} --env {ENV} {KEYS}")[0]
    for command in ["imitate data --out clone", "plot runs --out a.svg", "inspect runs/a"]:
        assert say(command)[0]
    say(f"check {ENV} --steps 50 {KEYS}")
    assert "refused the key ***" in say(f"check {ENV} {KEYS} --env-arg fail_at=3")[1]
    assert "refused the key ***" in say(f"train {ENV} {SMALL} {KEYS} {FAILING}")[1]
    assert "gravty" in say(f"train CartPole-v1 --env-arg gravty=1 {KEYS}")[1]
    assert not say(f"train CartPole-v1 --workers 1 --cluster sc://h/;token={SECRET}")[0]


@pytest.mark.long
def test_many_runs_and_a_study(say):
    many = f"train {ENV} {SMALL} {KEYS} --seeds 2 --processes 1"
    assert "refused the key ***" in say(f"{many} {FAILING} --out runs")[1]
    assert "--env-arg api_key=" in say(f"resume runs --env {ENV}")[1]
    assert say(f"resume runs/seed-0 --env {ENV} {KEYS} --env-arg fail_at=none")[0]
    assert say(f"resume runs --env {ENV} {KEYS} --env-arg fail_at=none")[0]
    assert tropism.load("runs/seed-1").steps == 256
    tune = f"tune {ENV} {SMALL} {KEYS} --trials 1 --test-seeds 0 --eval-episodes 1 --processes 1"
    assert say(f"{tune} --out study")[0]
    assert say(f"{tune} --out study --env-arg api_key={SECRET}-rotated")[0]
    assert "another environment" in say(f"{tune} --out study --env-arg price=2")[1]
    assert "refused the key ***" in say(f"{tune} --out failed --env-arg fail_at=3")[1]


def test_a_folder_of_format_1_passes_no_credential_on(say):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples/release-1/compiled", Path("old"))
    old = json.loads((folder / "run.json").read_text())
    old["env_kwargs"], old["staffing"]["cluster"] = {"token": SECRET}, f"ray://a:{SECRET}@head:1"
    (folder / "run.json").write_text(json.dumps(old))
    assert say("plot old --out a.svg")[0]
    assert "--env-arg token=" in say("evaluate old")[1]
    assert "--env-arg token=" in say("resume old --steps 200")[1]
    with warnings.catch_warnings(action="ignore", category=tropism.TropismWarning):
        tropism.resume(
            folder,
            env=lambda token: tropism.envs.compiled.classic.CartPole(),
            env_kwargs={"token": SECRET},
            cluster="processes",
            steps=200,
            progress=False,
        )


@pytest.mark.long
def test_the_address_of_a_cluster_loses_its_token(say, monkeypatch):
    def refuse(address, **options):
        raise ConnectionError(f"{address} does not answer")

    monkeypatch.setattr(pytest.importorskip("ray"), "init", refuse)
    address = f"ray://head:10001?token={SECRET}"
    for command in ["train --workers 1", "train --seeds 2", "tune"]:
        assert "token=***" in say(f"{command} CartPole-v1 {SMALL} --cluster {address}")[1]
    plan = RunConfig("CartPole-v1", None, 1, staffing=WorkerConfig(workers=1, cluster=address))
    Path("run.json").write_text(json.dumps(plan.to_json()))
