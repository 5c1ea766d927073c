import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tropism
from benchmarks import kills
from tropism import cli
from tropism.agent import selection
from tropism.cli.config_files import apply_assignments
from tropism.utils.settings_files import read_file

SMALL = "--steps 64 --envs 2 --set rollout_steps=16 --set network.hidden=8"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder. Returns its exit code or message, and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(cli.warnings, "formatwarning", cli.warnings.formatwarning)

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr()

    return run


def test_train_then_follow_the_closing_line(run):
    code, output = run(f"tropism train CartPole-v1 {SMALL} --env-arg max_episode_steps=4")
    assert code == 0
    assert "64/64  return 4" in output.err
    (folder,) = Path("runs").iterdir()
    assert f"The run is in {folder}." in output.out
    code, output = run(output.out.split("Next: ")[1] + " --episodes 3 --json")
    result = json.loads(output.out)
    assert (code, result["mean"], result["stderr"], result["returns"]) == (0, 4, 0, [4, 4, 4])


def test_stop_resume_plot_inspect_and_film(run):
    assert run(f"tropism train CartPole-v1 {SMALL} --out runs/b --seed 1")[0] == 0
    with pytest.warns(tropism.TropismWarning, match="learned nothing"):
        _, output = run(f"tropism train CartPole-v1 {SMALL} --out runs/a --max-seconds 0")
    assert output.out.endswith("Next: tropism resume runs/a\n")
    assert "Trained for 64 steps" in run("tropism resume runs/a")[1].out
    assert (
        "Trained for 128 steps"
        in run("tropism resume runs/a --steps 128 --set discount=0.5")[1].out
    )
    assert tropism.load("runs/a").algorithm.discount == 0.5
    assert run("tropism plot runs --metric entropy")[0] == 0
    text = run("tropism inspect runs/a --picture network.png")[1].out
    assert "actor: 58 parameters" in text  # 4 x 8 + 8, and 8 x 2 + 2.
    assert "critic: 49 parameters" in text
    assert "observation: mean [" in text
    for picture in ("curves.png", "network.png"):
        assert Path(picture).read_bytes().startswith(b"\x89PNG")
    assert "over 2 episodes" in run("tropism evaluate runs/a/best.safetensors --episodes 2")[1].out


def test_check_exits_with_an_error_only_for_what_would_stop_training(run):
    assert run("tropism check CartPole-v1 --steps 100")[0] == 0
    code, output = run("tropism check tests.support:Scripted --env-arg ends=2,0")
    assert (code, "terminated must be True or False" in output.out) == (1, True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
@pytest.mark.long
def test_a_run_that_is_killed_three_times_comes_to_the_same_end(tmp_path, monkeypatch):
    assert kills.trial(kills.CASES["DQN with priorities, host"], 3, tmp_path)[2]


def test_flags_beat_set_which_beats_the_file(run):
    Path("s.toml").write_text(
        'algorithm = "PPO"\nsteps = "1M"\nseed = 3\nepochs = 7\ndiscount = 0.5'
    )
    assert run(f"tropism train CartPole-v1 {SMALL} --config s.toml --set epochs=10 --out r")[0] == 0
    agent = tropism.load("r")
    assert (agent.steps, agent.algorithm.epochs, agent.algorithm.discount) == (64, 10, 0.5)
    assert json.loads(Path("r/run.json").read_text())["seed"] == 3


def test_a_module_in_the_current_folder_is_never_imported_because_a_file_names_it(run):
    Path("my_plant.py").write_text("from tests.support import Scripted as Plant")
    code, output = run(f"tropism train my_plant:Plant {SMALL} --env-arg length=5 --out 'my run'")
    command = "tropism evaluate 'my run' --env my_plant:Plant"
    assert output.out.endswith(command + "\n")
    del sys.modules["my_plant"]
    code, _ = run("tropism evaluate 'my run'")
    assert command in code
    assert "my_plant" not in sys.modules
    assert run(command)[1].out == "Mean return 5 ± 0 over 100 episodes\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train CartPole-v1 --set lerning_rate=1", "Did you mean 'learning_rate'"),
        ("train CartPole-v1 --set discount=1.5", "between 0 and 1"),
        ("train CartPole-v1 --set discount", "KEY=VALUE"),
        ("train CartPole-v1 --steps 0", "at least 1"),
        ("train CartPole-v1 --algorithm ppo2", "'ppo'"),
        ("train CartPole-v1 --config none.toml", "Cannot read none.toml"),
        ("train Cartpole-v1", "CartPole"),
        ("resume nowhere", "not a run folder"),
        ("plot nowhere", "not a run folder"),
        ("evaluate nowhere", "no file or run folder"),
    ],
)
def test_errors_are_short_and_leave_nothing(run, line, message):
    code, _ = run(f"tropism {line}")
    assert code.startswith("Error: ")
    assert message in code
    assert not list(Path().iterdir())


EXPECTED = {"max_kl": None, "network": {"hidden": [8, 8]}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'max_kl = "none"\n[network]\nhidden = [8, 8]\n'),
        ("a.JSON", '{"max_kl": null,\n"network": {"hidden": [8, 8]}}\n'),
    ],
)
def test_a_bom_and_crlf_change_nothing(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_file(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("assignment", "settings"),
    [
        ("network.hidden=8,4", {"network": tropism.Network(hidden=(8, 4))}),
        ("network.hidden = [8, 4]", {"network": tropism.Network(hidden=(8, 4))}),
        ("network.recurrent=lstm", {"network": tropism.Network(recurrent="lstm")}),
        ("learning-rate=.5e-3", {"learning_rate": 5e-4}),
        ("clip_range={start=0.2, end=0.1}", {"clip_range": tropism.Linear(0.2, 0.1)}),
        ("scale_rewards=False", {"scale_rewards": False}),
        ("max_grad_norm=none", {"max_grad_norm": None}),
    ],
)
def test_values_as_people_type_them(assignment, settings):
    assert tropism.PPO(**apply_assignments({}, [assignment])) == tropism.PPO(**settings)


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "tropism", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "evaluate" in finished.stdout
    assert "typer" in finished.stderr
    assert "jax" not in finished.stderr


def test_importing_every_public_name_starts_no_back_end():
    program = (
        "from tropism import *; PPO(); from jax._src import xla_bridge\n"
        "assert not xla_bridge.backends_are_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.slow
def test_distill_show_export_and_train_on(run):
    run(f"tropism train CartPole-v1 {SMALL} --env-arg max_episode_steps=5 --out teacher")
    distill = "tropism distill teacher --depth 2 --steps 500 --episodes 3 --out tree"
    assert "list of 4 names" in run(f"{distill} --name observation=x,v")[0]
    code, output = run(f"{distill} --name action=left,right --json")
    report = json.loads(output.out)
    assert (code, report["return"], report["teacher_return"]) == (0, 5, 5)
    assert Path("tree/tree.png").read_bytes().startswith(b"\x89PNG")
    printed = run("tropism rules tree --name action=left,right")[1].out
    assert printed == Path("tree/rules.txt").read_text()
    assert "action = left" in printed or "action = right" in printed
    assert json.loads(run("tropism evaluate tree --episodes 2 --json")[1].out)["mean"] == 5
    assert run("tropism inspect tree")[0] == run("tropism export tree")[0] == 0
    assert Path("tree/policy.onnx").exists()
    assert "Trained for" in run("tropism resume tree --steps 500")[1].out
    assert "Only a tree has rules" in run("tropism rules teacher")[0]


def test_several_seeds(run):
    code, output = run(f"tropism train tropism/CartPole-v1 {SMALL} --seeds 3 --seed 5 --out all")
    assert (code, sorted(path.name for path in Path("all").glob("[!.]*"))) == (
        0,
        ["seed-5", "seed-6", "seed-7"],
    )
    assert "interquartile mean return" in output.out
    assert (
        run(output.out.split("Next: ")[1])[0]
        == run("tropism evaluate all/seed-6 --episodes 1")[0]
        == 0
    )
    assert run("tropism resume all --steps 96")[1].out.count("Trained for 96 steps") == 3
    assert "for one run" in run("tropism train CartPole-v1 --seeds 2 --max-seconds 5")[0]


def test_record_a_controller_imitate_it_and_train_on(run, monkeypatch):
    monkeypatch.setattr(importlib.import_module("tropism.imitation.imitate"), "_STEPS", 300)
    Path("leaning.py").write_text("def lean(seen):\n    return int(seen[2] + seen[3] > 0)\n")
    assert "--env" in run("tropism record leaning:lean --out log")[0]
    recorded = "--episodes 12 --env-arg max_episode_steps=30 --out 'my log'"
    _, output = run(f"tropism record leaning:lean --env CartPole-v1 {recorded}")
    assert "12 episodes, with a mean return of 30," in output.out
    _, output = run(output.out.split("Next: ")[1] + " --out copy")
    assert float(re.search(r"agrees on ([\d.]+)%", output.out)[1]) > 85
    assert run(output.out.split("continue training: ")[1].replace("100k", "1k"))[0] == 0
    assert "mean return of 30," in run("tropism record copy --episodes 2 --out again")[1].out


def test_a_finished_run_says_so_and_refuses_changes_without_steps(run):
    run(f"tropism train CartPole-v1 {SMALL} --out r")
    code, output = run("tropism resume r")
    assert (code, "is finished" in output.out, "Trained" in output.out) == (0, True, False)
    for change in ("--set discount=0.5", "--env-arg max_episode_steps=3 --steps 64"):
        assert re.search("is finished.*add --steps", run(f"tropism resume r {change}")[0])


def test_evaluate_applies_and_shows_the_runs_arguments_but_no_credential(run):
    Path("keyed.py").write_text(
        "from tests.support import Scripted\n"
        "def plant(length=3, api_key=None):\n"
        "    assert api_key == 'sk-SECRET'\n"
        "    return Scripted(length=length)\n"
    )
    sys.path.insert(0, str(Path.cwd()))
    plant, kwargs = importlib.import_module("keyed").plant, {"length": 5, "api_key": "sk-SECRET"}
    settings = tropism.PPO(rollout_steps=16, network={"hidden": 8})
    tropism.train(plant, settings, steps=64, envs=2, env_kwargs=kwargs, out="r", progress=False)
    command = "tropism evaluate r --episodes 2 --env keyed:plant"
    assert "--env-arg api_key=..." in run(command)[0]
    _, output = run(f"{command} --env-arg api_key=sk-SECRET")
    assert output.out == "Mean return 5 ± 0 over 2 episodes\n"
    assert "keyed:plant(length=5, api_key=***)" in output.err
    command = "tropism resume r --env keyed:plant --steps 96"
    assert "--env-arg api_key=..." in run(command)[0]
    _, output = run(f"{command} --env-arg api_key=sk-SECRET")
    assert output.out.endswith("--env keyed:plant --env-arg api_key=...\n")


def test_commands_say_which_policy_they_use(run):
    settings = tropism.PPO(rollout_steps=16, network={"hidden": 8})
    agent = tropism.train("CartPole-v1", settings, steps=32, envs=2, progress=False)
    earlier = selection.snapshot(agent._core.learner)
    tropism.train("CartPole-v1", agent, steps=32, envs=2, progress=False)
    agent._core.selection = selection.Selection.of(earlier, agent._core.learner, "it is so")
    agent.save("a.safetensors")
    command = "tropism evaluate a.safetensors --env CartPole-v1 --episodes 1 --json"
    _, output = run(command)
    assert "The best policy, of step 32, is used: it is so." in output.err
    assert json.loads(output.out)["policy_steps"] == 32
    assert json.loads(run(f"{command} --last")[1].out)["policy_steps"] == 64


def test_compare_sweep_report_and_repeat(run):
    Path("rules_of_thumb.py").write_text("def idle(observation):\n    return [0.0]\n")
    options = "--env-arg max_episode_steps=5 --randomize g=(5,15) --out a"
    assert run(f"tropism train Pendulum-v1 {SMALL} {options}")[0] == 0
    assert run("tropism export a --out a.onnx")[0] == 0
    idle = "idle=rules_of_thumb:idle"
    result = json.loads(run(f"tropism compare a a.onnx {idle} --episodes 4 --json")[1].out)
    assert result["paired"]
    assert (
        abs(result["differences"]["a.onnx"]["mean"])
        < 1e-4
        < abs(result["differences"]["idle"]["mean"])
    )
    _, output = run(f"tropism sweep {idle} a --grid g=[2,20] --episodes 2 --plot g.png")
    assert [line.split()[0] for line in output.out.splitlines()] == ["g", "2", "20"]
    assert Path("g.png").exists()
    assert "is ambiguous" in run("tropism sweep a --grid g=2,5")[0]
    assert "Add --env ENV" in run(f"tropism compare {idle} a.onnx")[0]
    assert "idle" in run(f"tropism report a --against {idle} --episodes 3")[1].out
    page = Path("report.html").read_text()
    assert page.count('<th scope="col">g</th>') == page.count(">action_delay</th>") == 1
    (command,) = re.findall("<pre>(.*)</pre>", page)
    assert "The weights are the same as those of a." in run(command)[1].err
    assert "Mean change of action: " in run("tropism evaluate a --episodes 2 --details")[1].out
