import csv
import functools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import optuna
import pytest
from gymnasium import spaces

import tropism
from tests.samples.store import AGENTS, STUDY
from tests.support import Scripted, Spy
from tropism import TropismError
from tropism.algorithms import CATALOG
from tropism.cli.config_files import read_settings
from tropism.envs import env_spec
from tropism.experiments import tune_report
from tropism.experiments.search_space import SearchSpace
from tropism.experiments.study import open_study
from tropism.experiments.study_config import settings_to_json

slow = pytest.mark.slow


class Aiming(Spy):
    """Each update sets the action to `aim`, so that the best setting is known."""

    default_envs: ClassVar[int] = 1
    aim: float = 0.0
    length: int = 2

    def update(self, state, trajectory, key):
        bias = jnp.where(self.aim > 0.8, jnp.nan, jnp.full(1, self.aim))
        return eqx.tree_at(lambda x: x.head.output.bias, state, bias), {}


def target(best=0.3):
    def pay(action, t):
        return -abs(action[0] - best)

    return Scripted(lambda t: [0.0], pay, length=1, action_space=spaces.Box(-1, 1, (1,)))


def search(**options):
    given = {"steps": 270, "space": {"aim": (-1, 1)}, "eval_episodes": 1, "processes": 1}
    return tropism.tune(target, Aiming(), progress=False, **given | options)


@slow
@pytest.mark.filterwarnings("ignore:A file cannot hold your own algorithm")
@pytest.mark.long
def test_it_finds_the_best_setting_prunes_and_goes_on(tmp_path):
    out = tmp_path / "100% sure?"
    found = search(trials=30, seeds=2, test_seeds=2, out=out)
    assert found.algorithm.aim == pytest.approx(0.3, abs=0.1)
    assert found.winner.scores == pytest.approx([-abs(found.algorithm.aim - 0.3)] * 2, abs=1e-5)
    assert found.defaults.scores == pytest.approx([-0.3] * 2)
    for trial in found.trials:
        assert (trial.outcome == "diverged") == (trial.settings["aim"] > 0.8)
        assert trial.steps == 2 * max(trial.scores, default=0)
    outcomes = [trial.outcome for trial in found.trials]
    assert {"complete", "pruned", "diverged"} == set(outcomes)
    unspent = sum(540 - x.steps for x in found.trials if x.outcome == "pruned")
    assert found.saved == pytest.approx(unspent / (30 * 540))
    with (out / "trials.csv").open(newline="") as file:
        assert [row["outcome"] for row in csv.DictReader(file)] == outcomes
    assert (out / "trials.png").read_bytes().startswith(b"\x89PNG")

    more = search(trials=32, seeds=2, test_seeds=2, out=out)
    assert len({trial.settings["aim"] for trial in more.trials}) == 32
    assert all(trial in more.trials for trial in found.trials)
    with pytest.raises(TropismError, match="seeds=2, and not 1"):
        search(out=out)


@slow
@pytest.mark.long
def test_a_killed_study_goes_on_and_its_winner_trains(tmp_path):
    (tmp_path / "space.toml").write_text(
        "discount = { low = 0.9, high = 0.99 }\n[network]\nactivation = ['tanh']\n"
    )
    line = "tune CartPole-v1 --algorithm a2c --steps 2k --trials 4 --space space.toml --no-prune"
    line += " --test-seeds 1 --eval-episodes 1 --processes 2 --out study --set network.hidden=4"
    command = [sys.executable, "-m", "tropism", *line.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as first:
        assert first.stderr.readline().startswith(b"Trial")
        first.kill()
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "4 trials. Pruning saved 0%" in printed
    assert printed.endswith("Next: tropism train CartPole-v1 --config study/best.json\n")

    storage = optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study/study.db")
    study = optuna.load_study(study_name="tropism", storage=storage)
    trials, best = study.trials, study.best_params
    storage.remove_session()
    storage.engine.dispose()
    cut = [x.params for x in trials if x.state.name == "FAIL" and len(x.params) == 2]
    assert cut
    assert all(point in [x.params for x in trials if x.value is not None] for point in cut)
    flags = dict.fromkeys(["algorithm", "steps", "seed", "envs"])
    settings, plan = read_settings(tmp_path / "study" / "best.json", None, flags)
    discount = 0.99 if "worse" in printed else best["discount"]  # One test seed decides that.
    assert settings == tropism.A2C(discount=discount, network={"hidden": 4})
    assert plan["steps"] == 2000


@slow
@pytest.mark.filterwarnings("ignore:A file cannot hold your own algorithm")
@pytest.mark.long
def test_a_winner_that_loses_gives_way_and_another_environment_is_refused(tmp_path):
    def tune(best):
        given = {"steps": 2, "trials": 1, "test_seeds": 2, "eval_episodes": 1, "processes": 1}
        return tropism.tune(
            lambda: target(best), Aiming(), space={"aim": [-0.5]}, out=tmp_path, **given
        )

    found = tune(0.3)
    assert [*found.winner.scores, *found.defaults.scores] == pytest.approx([-0.8] * 2 + [-0.3] * 2)
    assert found.algorithm.aim == json.loads((tmp_path / "best.json").read_text())["aim"] == 0
    assert "holds the defaults" in str(found)
    with pytest.raises(TropismError, match="another environment"):
        tune(-0.5)


@slow
def test_a_study_of_the_first_release_goes_on(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "samples/release-1/study", tmp_path / "study")
    with (out / "trials.csv").open(newline="") as file:
        before = {int(x["trial"]): float(x["score"]) for x in csv.DictReader(file)}
    found = tropism.tune("CartPole-v1", AGENTS["ppo"], trials=4, out=out, progress=False, **STUDY)
    after = {x.number: x.score for x in found.trials}
    assert len(before) == 3
    assert after == {**before, 3: after[3]}
    assert found.defaults.scores == [41.7, 17.5]


def test_an_old_study_keeps_its_defaults_and_loses_its_credentials(tmp_path):
    """The plan is one that format 1 wrote for DQN(network=Network(hidden=4)) and a class."""
    old = tropism.DQN(network={"hidden": 4, "activation": "tanh", "layer_norm": False}, n_step=3)
    settings = settings_to_json(old)
    del settings["network"]["dropout"], settings["discount"]
    plan = {"format": 1, "env_name": "Scripted", "algorithm": settings, "seed": 0}
    plan |= {"env_kwargs": "{'token': 'hunter2', 'limits': (0, 2)}", "space": {"n_step": ["1"]}}
    with open_study(tmp_path, {"seed": 0}, SearchSpace(old, None)) as study:
        study.set_user_attr("plan", plan)

    def go_on(limits=(0, 2), **changes):
        space = SearchSpace(tropism.DQN(network={"hidden": 4}, **changes), {"n_step": [1]})
        asked = {**env_spec.describe(Scripted, {"token": "new", "limits": limits}), "seed": 0}
        with open_study(tmp_path, asked, space):
            return space.base

    assert b"hunter2" in (tmp_path / "study.db").read_bytes()
    with pytest.raises(TropismError, match=r"Scripted\(token=\*\*\*, limits=\(0, 2\)\), and not"):
        go_on(limits=(0, 3))
    with pytest.warns(tropism.TropismWarning, match="knows its environment only as"):
        assert go_on() == old.replace(gradient_steps=8)
    assert b"hunter2" not in (tmp_path / "study.db").read_bytes()
    assert go_on() == old.replace(gradient_steps=8)
    with pytest.raises(TropismError, match="batch_size="):
        go_on(batch_size=7)


def test_choices_keep_their_labels_when_settings_gain_a_field():
    space = SearchSpace(tropism.PPO(), {"network": [tropism.Network(4), tropism.Network(8)]})
    space.adopt_labels({"network": ['{"hidden": [4]}', '{"hidden": [16]}']})
    first, second = space.to_json()["network"]
    assert first == '{"hidden": [4]}'
    assert json.loads(second)["hidden"] == [8]


@slow
def test_errors_in_every_trial_end_the_search():
    def broken():
        return Scripted(pay=lambda action, t: math.nan)

    with pytest.raises(TropismError, match="reward must be finite"):
        tropism.tune(broken, steps=100, processes=1, progress=False)


@pytest.mark.parametrize("name", CATALOG)
def test_each_built_in_space_fits_its_algorithm_and_spares_what_was_set(name):
    space = SearchSpace(CATALOG[name](discount=0.5), None)
    point = space.suggest(optuna.create_study().ask())
    settings = space.settings(point)
    assert (settings.learning_rate, settings.discount) == (point["learning_rate"], 0.5)
    assert len(point) >= 2


def test_the_search_starts_nearest_to_the_defaults():
    given = {"learning_rate": (1e-5, 1), "epochs": (1, 4), "discount": [0.5, 0.99]}
    space = SearchSpace(tropism.PPO(), given | {"gae_lambda": [0.1], "max_kl": (0.1, 1)})
    assert space.nearest_to_base() == {"learning_rate": 1e-3, "epochs": 4, "discount": "0.99"}


@slow
@pytest.mark.long
def test_trials_that_tie_are_pruned_too():
    box = spaces.Box(-1, 1, (1,))
    flat = functools.partial(Scripted, pay=lambda action, t: -1.0, length=1, action_space=box)
    options = {"steps": 54, "trials": 19, "test_seeds": 0, "eval_episodes": 1, "processes": 1}
    space = {"discount": (0, 1)}
    found = tropism.tune(flat, Aiming(), space=space, progress=False, **options)
    assert found.saved > 0.3


def test_the_forms_of_a_space():
    given = {
        "learning_rate": (1e-5, 1e-2),
        "discount": (0, 1),
        "epochs": {"low": 2.0, "high": 40.0, "log": False},
        "network.hidden": [(8,), [8, 8]],
        "network": {"recurrent": [None, "gru"]},
        "clip_range": [tropism.Linear(0.3, 0.1)],
    }
    space = SearchSpace(tropism.PPO(), given)
    described = json.loads(json.dumps(space.to_json()))
    assert described["learning_rate"] == {"low": 1e-5, "high": 1e-2, "log": True}
    point = {name: x[-1] if isinstance(x, list) else x["high"] for name, x in described.items()}
    assert (type(point["discount"]), type(point["epochs"])) == (float, int)
    network = tropism.Network(hidden=(8, 8), recurrent="gru")
    assert space.settings(point) == tropism.PPO(
        learning_rate=1e-2,
        discount=1,
        epochs=40,
        network=network,
        clip_range=given["clip_range"][0],
    )


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lr": (1e-4, 1e-2)}, "Did you mean 'learning_rate'"),
        ({"network.hiden": [8]}, "Did you mean 'hidden'"),
        ({"discount": (0.9, 1.5)}, "discount should be between"),
        ({"discount": (0.99, 0.9)}, "the lower first"),
        ({"entropy_weight": {"low": 0, "high": 1, "log": True}}, "both above 0"),
        ({"discount": 0.9}, "list of choices"),
        ({}, "at least one setting"),
    ],
)
def test_a_bad_space_is_refused_before_anything_runs(space, message, tmp_path):
    with pytest.raises(TropismError, match=message):
        tropism.tune("CartPole-v1", steps=10, space=space, out=tmp_path / "study")
    assert not list(tmp_path.iterdir())


def test_text_stays_text_in_the_table():
    trial = tune_report.Trial(0, "failed", {1: -2.0}, 1, {"a": "=1+1", "b": "-1"}, "@here")
    assert tune_report.table([trial]).splitlines()[1] == "0,failed,-2.0,1,'=1+1,-1,'@here"
