"""Tracking, against a real MLflow server behind a relay that can fail in several ways."""

import contextlib
import json
import os
import shlex
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
import warnings
from pathlib import Path

import gymnasium as gym
import pytest

import tropism
from tests.support import Scripted, assert_same_arrays, resume, train
from tests.team_support import Noisy
from tropism import TropismError, TropismWarning, cli
from tropism.metrics.thinning import Thinner
from tropism.storage.runs import RunFolder
from tropism.training.tracking import sender
from tropism.training.tracking.client import legal_name
from tropism.training.tracking.target import read_target

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
SECRET = "hunter2"
PPO = tropism.PPO(network={"hidden": (8,)}, rollout_steps=125, epochs=1)
ODD = "cost [$]"


def heavy(test):
    return pytest.mark.slow(pytest.mark.long(test))


def plant(api_key=None, url=None, price=1):
    return Scripted(pay=lambda action, t: float(action), inform=lambda t: {ODD: 2.0})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch, tmp_path):
    """MLflow changes the variables itself, so they are all put back."""
    before = dict(os.environ)
    for name in [x for x in before if x.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ.update(QUIET)
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    variables = {k: x for k, x in os.environ.items() if not k.startswith("MLFLOW_")}
    variables |= QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = f"-m mlflow server --host 127.0.0.1 --port {port} --workers 1"
    command += " --backend-store-uri sqlite:///server.db"
    with (folder / "log").open("w") as log:
        options = {"cwd": folder, "env": variables, "stdout": log, "stderr": log}
        process = subprocess.Popen(
            [sys.executable, *command.split()], start_new_session=True, **options
        )
    try:
        deadline = time.monotonic() + 180
        while True:
            with contextlib.suppress(OSError):
                Server(port).get("experiments/get", experiment_id="0")
                break
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        yield Server(port)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Server:
    """Reads the server through its REST interface, and not with the client under test."""

    def __init__(self, port):
        self.port, self.uri = port, f"http://127.0.0.1:{port}"

    def read(self, path, body=None):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{self.uri}/{path}", data, headers)) as reply:
            return reply.read()

    def get(self, path, **query):
        return json.loads(self.read(f"api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"))

    def runs(self, experiment):
        """Return the experiment's runs by name, each as one flat dict."""
        found = self.get("experiments/get-by-name", experiment_name=experiment)["experiment"]
        body = {"experiment_ids": [found["experiment_id"]]}
        runs = json.loads(self.read("api/2.0/mlflow/runs/search", body)).get("runs", [])
        named = {}
        for run in runs:
            data = {k: {x["key"]: x["value"] for x in xs} for k, xs in run["data"].items()}
            named[run["info"]["run_name"]] = {"metrics": {}, **run["info"], **data}
        assert len(named) == len(runs)
        return named

    def history(self, run, name):
        found = self.get(
            "metrics/get-history", run_id=run["run_id"], metric_key=name, max_results=999
        )
        return sorted((x["step"], x["value"]) for x in found.get("metrics", []))

    def artifact(self, run, name):
        path = run["artifact_uri"].removeprefix("mlflow-artifacts:/")
        Path(name).write_bytes(self.read(f"api/2.0/mlflow-artifacts/artifacts/{path}/{name}"))
        return Path(name)


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to the server while `mode` is "up". It may also be "down" or "hung"."""

    daemon_threads, block_on_close = True, False

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.mode = port, "up"
        self.uri = f"http://anna:{SECRET}@127.0.0.1:{self.server_address[1]}"

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.port)) as upstream:
            threading.Thread(target=self.copy, args=(upstream, client), daemon=True).start()
            self.copy(client, upstream)

    def copy(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.mode != "down":
                if self.mode == "up":
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def patient():
    """A busy test machine must not count as a slow server."""
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "60"


def curve(folder, name="return"):
    return [
        (x["steps"], x[name]) for x in RunFolder(Path(folder)).rows() if x.get(name) is not None
    ]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def command(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tropism", *shlex.split(line)])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    assert stopped.value.code == 0


@heavy
@pytest.mark.usefixtures("patient", "no_process_is_left")
def test_a_stopped_and_resumed_run_is_one_run_with_no_credential(server, relay, capfd):
    os.environ["MLFLOW_TRACKING_URI"] = relay.uri
    kwargs = {"api_key": "swordfish", "url": "mqtt://bob:swordfish@broker", "price": 3}
    option = {"experiment": "whole", "tags": {"plant": "north", "token": "swordfish"}}

    def interrupt(row):
        if row["steps"] == 2000:
            raise KeyboardInterrupt

    given = {"envs": 1, "env_kwargs": kwargs, "callback": interrupt, "mlflow": option}
    with pytest.raises(KeyboardInterrupt):
        train(plant, PPO, 3000, out="a", seed=4, **given)
    assert server.runs("whole")["a"]["status"] == "KILLED"
    agent = tropism.resume("a", env=plant, env_kwargs=kwargs, steps=4000)

    (run,) = server.runs("whole").values()
    assert run["status"] == "FINISHED"
    assert server.history(run, "return") == curve("a")
    assert [steps for steps, _ in curve("a")] == [1000, 2000, 3000, 4000]
    assert run["metrics"][legal_name(f"info/{ODD}")] == 2
    expected = {"algorithm": "ppo", "seed": "4", "epochs": "1", "network.hidden": "[8]"}
    expected |= {"env_kwargs.price": "3", "env_kwargs.api_key": "***", "steps": "3000"}
    assert run["params"].items() >= expected.items()
    assert run["tags"].items() >= {"changed.steps": "4000", "plant": "north"}.items()
    assert_same_arrays(tropism.load(server.artifact(run, "agent.safetensors")), agent)

    printed = "".join(capfd.readouterr())
    assert f"runs/{run['run_id']}" in printed
    files = b"".join(x.read_bytes() for x in Path().rglob("*") if x.is_file())
    for secret in (SECRET, "swordfish"):
        assert secret not in printed + json.dumps(run)
        assert secret.encode() not in files


@heavy
@pytest.mark.usefixtures("patient", "no_process_is_left")
def test_a_server_that_dies_midway_warns_once_and_gets_the_rest_later(server, relay, monkeypatch):
    def kill_the_server(row):
        if row["steps"] == 1000:
            wait_for(lambda: RunFolder(Path("a")).tracking()["run_id"])
            wait_for(lambda: "return" in server.runs("dies")["a"]["metrics"])
            relay.mode = "down"

    option = {"uri": relay.uri, "experiment": "dies"}
    with pytest.warns(TropismWarning, match="MLflow is failing.*tropism resume a") as caught:
        agent = train(plant, PPO, 3000, envs=1, out="a", callback=kill_the_server, mlflow=option)
    assert [Path(x.filename).name for x in caught] == ["support.py"]  # The caller of `train`.
    assert SECRET not in str(caught[0].message)
    assert_same_arrays(agent, train(plant, PPO, 3000, envs=1))
    assert server.history(server.runs("dies")["a"], "return") == curve("a")[:1]

    relay.mode = "up"
    command(f"resume a --mlflow {relay.uri}", monkeypatch)
    (run,) = server.runs("dies").values()
    assert (run["status"], server.history(run, "return")) == ("FINISHED", curve("a"))
    assert_same_arrays(tropism.load(server.artifact(run, "agent.safetensors")), agent)


@heavy
@pytest.mark.usefixtures("patient")
def test_a_server_that_recovers_gets_everything_even_if_warnings_are_errors(
    server, relay, monkeypatch
):
    relay.mode, senders, submit = "down", [], sender.Sender.submit
    monkeypatch.setattr(sender.Sender, "submit", lambda *x: senders.append(x[0]) or submit(*x))
    rows = []

    def recover(row):
        rows.append((row["steps"], row["return"]))
        if len(rows) == 1:
            wait_for(lambda: senders[0].failure)
        relay.mode = "down" if len(rows) == 1 else "up"

    option = {"uri": relay.uri, "experiment": "recovers"}
    train(plant, PPO, 3000, envs=1, callback=recover, mlflow=option)
    (run,) = server.runs("recovers").values()
    assert (run["status"], server.history(run, "return")) == ("FINISHED", rows)


@heavy
@pytest.mark.usefixtures("no_process_is_left")
def test_a_hung_server_is_left_without_an_answer(relay, monkeypatch):
    relay.mode, threads = "hung", threading.enumerate()
    monkeypatch.setattr(sender, "_PATIENCE", 1.0)
    with pytest.warns(TropismWarning, match="answers too slowly") as caught:
        assert train(plant, PPO, 2000, envs=1, mlflow=relay.uri).steps == 2000
    assert len(caught) == 1  # The request's own timeout would have given another cause.
    assert not [x for x in threading.enumerate() if x not in threads and "_work" in x.name]


@heavy
@pytest.mark.usefixtures("no_process_is_left")
def test_a_missing_server_does_not_hide_the_simulators_error():
    def fail(row):
        raise OSError("the solver broke")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens.
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.warns(TropismWarning, match=r"\(Connection refused\)") as warned,
            pytest.raises(OSError, match="the solver broke") as caught,
        ):
            train(plant, PPO, 2000, envs=1, callback=fail, mlflow=uri)
    assert (len(warned), caught.value.agent.steps) == (1, 1000)


@heavy
def test_a_team_goes_into_the_active_run_and_a_second_agent_below_it(server, patient):
    program = f"""
import mlflow, tropism
from tests.training.test_tracking import PPO, Noisy, plant, train

mlflow.set_tracking_uri({server.uri!r})
mlflow.set_experiment("active")
with mlflow.start_run(run_name="mine") as run:
    mlflow.log_param("seed", "mine")
    train(Noisy, PPO, 1000, envs=1, groups={{"lead": ["a0"]}}, mlflow=True)
    assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
    train(plant, PPO, 1000, envs=1, mlflow={{"run_name": "second"}})
"""
    root = str(Path(__file__).parents[2])
    subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": root}, check=True
    )
    runs = server.runs("active")
    assert runs.keys() == {"mine", "second"}
    assert (runs["mine"]["params"]["seed"], runs["mine"]["tags"]["changed.seed"]) == ("mine", "0")
    assert "return/lead" in runs["mine"]["metrics"]
    team = tropism.load(server.artifact(runs["mine"], "agent.safetensors"))
    assert set(team) == set(Noisy().possible_agents)
    assert runs["second"]["tags"]["mlflow.parentRunId"] == runs["mine"]["run_id"]


@heavy
@pytest.mark.usefixtures("patient")
def test_a_settings_file_tracks_vectorised_seeds(server, monkeypatch):
    settings = f'epochs = 1\n[mlflow]\nuri = "{server.uri}"\nexperiment = "seeds"\n'
    Path("a.toml").write_text(settings)
    line = "train tropism/CartPole-v1 --config a.toml --steps 2k --seeds 2 --eval-episodes 0"
    command(f"{line} --set network.hidden=[8] --out many", monkeypatch)
    runs = server.runs("seeds")
    assert runs.keys() == {"many", "PPO, seed 0", "PPO, seed 1"}
    for seed in (0, 1):
        run, folder = runs[f"PPO, seed {seed}"], Path(f"many/seed-{seed}")
        assert run["tags"]["mlflow.parentRunId"] == runs["many"]["run_id"]
        assert server.history(run, "return") == curve(folder) != []
        assert RunFolder(folder).tracking()["run_id"] == run["run_id"]
        saved = tropism.load(server.artifact(run, "agent.safetensors"))
        assert_same_arrays(saved, tropism.load(folder))
    assert {run["status"] for run in runs.values()} == {"FINISHED"}


@heavy
@pytest.mark.usefixtures("patient")
def test_runs_and_trials_in_other_processes_are_tracked(server):
    os.environ["MLFLOW_TRACKING_URI"] = server.uri
    given = {"steps": 2000, "envs": 1, "processes": 1, "progress": False, "eval_episodes": 2}
    agents = tropism.train_many("CartPole-v1", PPO, seeds=[3], mlflow="pool", **given)
    run = server.runs("pool")["PPO, seed 3"]
    assert [steps for steps, _ in server.history(run, "return")] == [1000, 2000]
    assert run["metrics"]["score"] == agents.summaries[0].scores[0]

    given |= {"steps": 250, "space": {"discount": (0.5, 0.9)}, "prune": False, "test_seeds": 1}
    result = tropism.tune("CartPole-v1", PPO, trials=2, out="study", mlflow="tune", **given)
    runs = server.runs("tune")
    assert runs.keys() == {"study", "trial 0", "trial 1"}
    for trial in result.trials:
        run = runs[f"trial {trial.number}"]
        assert server.history(run, "score") == sorted(trial.scores.items())
        assert float(run["params"]["discount"]) == trial.settings["discount"]
    assert runs["study"]["metrics"]["score/winner"] == result.winner.scores[0]
    best = json.loads(server.artifact(runs["study"], "best.json").read_text())
    assert best == json.loads(Path("study/best.json").read_text())


def test_an_address_that_only_the_folder_names_is_not_contacted(monkeypatch):
    train(plant, PPO, 125, envs=1, out="a")
    RunFolder(Path("a")).write_tracking({"store": "http://127.0.0.1:9", "run_id": "abc"})
    monkeypatch.delattr(sender.Sender, "__init__")
    with pytest.warns(TropismWarning, match="tracked in http://127.0.0.1:9, and no address"):
        assert resume("a", env=plant, steps=250).steps == 250
    assert resume("a", env=plant, steps=375, mlflow=False).steps == 375
    os.environ["MLFLOW_TRACKING_URI"] = f"http://anna:{SECRET}@127.0.0.1:9/"
    assert read_target(None, RunFolder(Path("a"))).earlier_run == "abc"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (3, "must be True, an experiment's name"),
        ("", "text that is not empty"),
        ("localhost:5000", "Put http:// before it"),
        (f"anna:{SECRET}@tracker", "Put http:// before it"),
        ({"experimnt": "a"}, "Did you mean 'experiment'"),
        ({"tags": ["a"]}, "must be a dict"),
    ],
)
def test_a_bad_argument_is_refused_before_training(option, message):
    with pytest.raises(TropismError, match=message) as caught:
        train(gym.Env, PPO, 1000, out="a", mlflow=option)
    assert SECRET not in str(caught.value)
    assert not Path("a").exists()


def test_a_missing_mlflow_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(TropismError, match=r'pip install "\.\[mlflow\]"'):
        train(plant, PPO, 1000, mlflow=True)


@pytest.mark.parametrize(
    "uri",
    [
        f"postgresql+psycopg2://anna:{SECRET}@db/mlflow",
        f"https://anna:{SECRET}%2F@x@db/mlflow",
        f"https://{SECRET}@db/mlflow",
        f"mysql://db/mlflow?password={SECRET}",
        f"mysql://db/mlflow?password=a@{SECRET}",
    ],
)
def test_a_credential_in_a_uri_is_not_recorded_or_shown(uri):
    target = read_target(uri)
    assert target.store.endswith("://db/mlflow")
    said = target.redact(
        f"{uri} refused {SECRET}{'%2F@x' * ('%' in uri)}" if "a@" not in uri else uri
    )
    assert SECRET not in said + json.dumps(target.to_json()) + repr(target)


@heavy
def test_mlflow_accepts_every_changed_name_and_they_stay_distinct():
    names = [
        "a[0]",
        "a(0)",
        "a_0_",
        "a//b",
        "/a",
        "a/",
        "..",
        "../a",
        "a/./b",
        "",
        "\ud800",
        "温度",
    ]
    names += ["x" * 300, "x" * 301, "a\n", "...a", "x" * 242 + "/" + "y" * 20]
    legal = [legal_name(name) for name in names]
    assert len(set(legal)) == len(names)
    assert legal_name("info/温度.a b-c") == "info/温度.a b-c"
    check = "import sys; from mlflow.utils.validation import _validate_metric as check\n"
    check += "for name in sys.argv[1:]: check(name, 1.0, 0, 0)"
    subprocess.run([sys.executable, "-c", check, *legal], check=True)


def test_a_fast_run_is_thinned_and_a_slow_one_is_not():
    def kept(seconds_per_row):
        thinner = Thinner()
        rows = [
            {"steps": 1000 * i, "seconds": i * seconds_per_row, "return": i, "length": None}
            | ({"evaluation": 1.0} if i in (9001, 9002) else {})
            for i in range(1, 10_001)
        ]
        thinned = [*map(thinner.thin, rows), thinner.thin(rows[-1], last=True)]
        assert sum("evaluation" in row for row in thinned) == 2
        assert not any("length" in row for row in thinned)
        return [row["return"] for row in thinned if "return" in row]

    assert kept(5) == list(range(1, 10_001))
    fast = kept(0.001)
    assert (fast[:99], fast[-1]) == (list(range(1, 100)), 10_000)
    assert len(fast) < 600
