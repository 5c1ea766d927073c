"""A team's files, resuming, workers, members and evidence."""

import functools
import json
import pickle
import shlex
import sys

import numpy as np
import onnxruntime
import pytest

import tropism
from tests.support import assert_same_arrays, assert_same_runs, resume, train
from tests.team_support import RPS, TIC_TAC_TOE, Crew, Nim, Noisy, nim_mask
from tropism import TropismError, TropismWarning, cli
from tropism.training.loop import TrainLoop

TINY = {"hidden": (8,)}
MEMORY = {**TINY, "recurrent": "gru", "recurrent_size": 4}
PPO = tropism.PPO(network=TINY, rollout_steps=16, epochs=2)
REPLAY = {"batch_size": 8, "warmup_steps": 16, "replay_capacity": 500, "gradient_steps": 2}


def stopped_and_resumed(folder, env, settings, steps, pauses, **options):
    """Interrupt after each of these numbers of steps, amid or between rollouts and episodes."""
    fixed = {"fixed": options["fixed"]} if "fixed" in options else {}
    for number, pause in enumerate(pauses):
        calls = iter(range(10**6))

        def interrupt(loop, calls=calls, pause=pause):
            if next(calls) == pause:
                raise KeyboardInterrupt
            return False

        start = functools.partial(train, env, settings, steps, out=folder, **options)
        run = functools.partial(resume, folder, env=env, **fixed) if number else start
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TrainLoop, "_should_pause", interrupt)
            with pytest.raises(KeyboardInterrupt):
                run()
        assert tropism.load(folder).steps < steps
    return resume(folder, env=env, **fixed)


def careful(observation):
    return observation["cue"]


@pytest.mark.parametrize(
    ("env", "settings", "options"),
    [
        (Noisy, PPO.replace(network=MEMORY), {"groups": {"lead": ["a0"]}}),
        (Noisy, tropism.SAC(network=TINY, **REPLAY), {"fixed": {"a0": "random"}}),
        (Noisy, PPO.replace(limits={"cost": 9}), {"fixed": {"a1": careful}}),
        (Nim, tropism.DQN(network=TINY, **REPLAY), {}),
        (RPS, PPO, {}),
    ],
    ids=["memory", "replay", "limits", "turns", "averaged"],
)
def test_a_team_resumes_exactly(env, settings, options, tmp_path, monkeypatch):
    monkeypatch.setattr("tropism.agent.pool._MIN_INTERVAL", 500)
    options = {"envs": 4, **options}
    whole = train(env, settings, 2400, out=tmp_path / "whole", **options)
    parts = stopped_and_resumed(
        tmp_path / "parts", env, settings, 2400, [6, 14, 233, 40], **options
    )
    assert_same_arrays(whole, parts)
    assert_same_runs(tmp_path / "whole", tmp_path / "parts")


def test_a_run_that_a_simulator_stopped_resumes_exactly(tmp_path):
    whole = train(Noisy(), PPO, 200, eval_episodes=0)
    with pytest.raises(OSError, match="failed") as failure:
        train(Noisy(fails_at=120), PPO, 200, eval_episodes=0, out=tmp_path)
    assert isinstance(failure.value.agent, tropism.Team)
    assert_same_arrays(whole, resume(tmp_path, env=Noisy()))


def test_a_run_can_be_repeated(tmp_path):
    options = {"groups": {"lead": ["a0"]}, "fixed": {"a2": "random"}}
    train(Noisy, PPO, 256, out=tmp_path / "first", **options)
    tropism.repeat(tmp_path / "first", out=tmp_path / "again", env=Noisy, progress=False)
    assert_same_runs(tmp_path / "first", tmp_path / "again")


def test_one_file_holds_a_team_with_its_pool_and_its_fixed_agents(tmp_path):
    players = train(Nim, PPO, 6400)
    players.save(tmp_path / "players.safetensors")
    loaded = tropism.load(tmp_path / "players.safetensors")
    assert loaded._core.learner.pool.ratings() == players._core.learner.pool.ratings()
    assert_same_arrays(train(Nim, loaded, 256), train(Nim, players, 256))

    team = train(Nim, PPO, 256, fixed={"second": tmp_path / "players.safetensors"})
    team.save(tmp_path / "team.safetensors")
    (tmp_path / "players.safetensors").unlink()
    loaded = tropism.load(tmp_path / "team.safetensors", algorithm=PPO)
    assert_same_arrays(loaded, team)
    a, b = (tropism.evaluate(x, Nim, episodes=3) for x in (loaded, team))
    assert (a.returns.tolist(), a.lengths.tolist()) == (b.returns.tolist(), b.lengths.tolist())


def test_a_function_is_not_saved_and_is_asked_for(tmp_path):
    train(Noisy, PPO, 128, fixed={"a1": careful}).save(tmp_path / "team.safetensors")
    team = tropism.load(tmp_path / "team.safetensors")
    for call in (lambda: tropism.evaluate(team, Noisy), lambda: train(Noisy, team, 16)):
        with pytest.raises(TropismError, match=r"a1 was fixed.*fixed=\{'a1'"):
            call()
    assert tropism.evaluate(team, Noisy, episodes=2, fixed={"a1": careful}).mean >= 5
    assert train(Noisy, team, 128, envs=2, fixed={"a1": careful}).steps == 256


def test_another_environment_is_refused():
    team = train(Crew(), PPO, 16)
    with pytest.raises(TropismError, match="The team has the agents"):
        train(Crew(3), team, 16)
    with pytest.raises(TropismError, match="no agent called 'a2'"):
        tropism.evaluate(team, Crew(3))
    with pytest.raises(TropismError, match="several agents"):
        train("CartPole-v1", team, 16)
    with pytest.raises(TropismError, match="cannot become fixed"):
        train(Crew(), team, 16, fixed={"a1": "random"})
    with pytest.raises(TropismError, match="belongs to a team"):
        team["a0"].act([0.0])
    with pytest.raises(TropismError, match=r"team\.policy\(\)\[name\]"):
        team["a1"].policy()


@pytest.mark.slow
@pytest.mark.usefixtures("no_process_is_left")
def test_workers_give_the_same_team_and_resume_it(tmp_path):
    options = {"envs": 4, "fixed": {"a0": "random"}}
    alone = train(Noisy, PPO, 320, **options)
    together = stopped_and_resumed(tmp_path, Noisy, PPO, 320, [22], workers=2, **options)
    assert_same_arrays(alone, together)


@pytest.mark.slow
@pytest.mark.usefixtures("no_process_is_left")
@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_failed_simulator_or_worker_is_replaced(fault, tmp_path):
    kwargs = {"fails_at": 1500, "fault": fault, "once": tmp_path / "failed"}
    rows = []
    with pytest.warns(TropismWarning, match="restarts"):
        team = train(Noisy, PPO, 3200, envs=2, workers=1, env_kwargs=kwargs, callback=rows.append)
    assert team.steps == 3200
    assert sum(row["restarts"] for row in rows) == 1


@pytest.fixture(scope="module")
def team():
    return train(Noisy, PPO.replace(network=MEMORY, learning_rate=0.01), 512)


def test_a_member_acts_as_it_does_in_the_team_without_any_state(team, tmp_path):
    policy, env, differed = pickle.loads(pickle.dumps(team.policy())), Noisy(), False
    members = {name: policy[name] for name in team}
    assert members["a1"].observation_space == env.observation_space("a1")
    members["a1"].export(tmp_path / "a1.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a1.onnx")
    inputs = {"observation.action_mask", "observation.cue", "carry"}
    assert {x.name for x in session.get_inputs()} == inputs
    observations, _ = env.reset(seed=0)
    while env.agents:
        feed = {f"observation.{k}": np.asarray(x)[None] for k, x in observations["a1"].items()}
        exported = session.run(None, {**feed, "carry": members["a1"].carry[None]})
        actions = policy({x: observations[x] for x in env.agents})
        assert actions == {name: members[name](observations[name]) for name in env.agents}
        assert exported[0] == actions["a1"]
        np.testing.assert_allclose(exported[1][0], members["a1"].carry, atol=1e-5)
        observations = env.step(actions)[0]
    policy.reset()
    for member in members.values():
        assert not member.carry.any()
        member({"cue": 0, "action_mask": [1, 1, 0]})
        differed |= not np.allclose(member.carry, members["a0"].carry)
    assert differed


@pytest.mark.slow
def test_a_member_is_distilled_among_the_others(monkeypatch):
    monkeypatch.setattr("tropism.imitation.distill._ROUNDS", 3)
    policy = train(Noisy, PPO.replace(epochs=10), 4000).policy()
    tree = tropism.distill(policy["a2"], Noisy, depth=1, steps=1000, episodes=5, progress=False)
    assert tree.metrics["agreement"] == 1
    assert "cue" in str(tree.rules())
    assert tropism.evaluate({**policy, "a2": tree}, Noisy).mean == 12


def test_evaluate_and_compare_take_rules_for_all_or_by_name(team):
    def everyone(observations, info):
        assert info.keys() == observations.keys()
        return {name: careful(x) for name, x in observations.items()}

    by_name = dict.fromkeys(team, careful)
    result = tropism.compare({"all": everyone, "each": by_name, "team": team}, Noisy, episodes=20)
    assert result.paired
    assert result["all"].mean == result["each"].mean == 12
    assert {k: x.mean() for k, x in result["all"].by_agent.items()} == {"a0": 12, "a1": 12, "a2": 6}
    assert result.difference("team", "all").mean < 0
    doubled = tropism.sweep({"all": everyone}, Noisy, {"gain": [2]}, episodes=2)
    assert doubled.results[0]["all"].mean == 24


def test_arguments_are_randomized():
    rows = []
    train(Noisy, PPO, 128, randomize={"gain": [0.0, 0.0]}, callback=rows.append)
    assert rows[0]["return"] == 0


def test_an_opponent_takes_each_side_in_turn():
    def perfect(stones):
        return stones % 4 or 1

    result = tropism.evaluate(
        {"first": perfect, "second": perfect}, Nim, episodes=6, opponent=perfect
    )
    assert sorted(result.returns) == [-1] * 3 + [1] * 3
    assert result.by_agent["first"].tolist() == [1] * 6
    assert "(1 as first; -1 as second)" in str(result)


def test_one_agent_among_others_is_a_gymnasium_environment():
    env = tropism.single_agent_env(Nim(6), "second", {"first": lambda stones: 1})
    observation, info = env.reset(seed=0)
    np.testing.assert_equal((observation, info), (5, nim_mask(5)))
    assert env.step(1)[:4] == (3, 0, False, False)
    assert env.step(3)[:4] == (3, 1, True, False)


@pytest.mark.slow
def test_a_report_covers_a_team_and_a_game(team, tmp_path):
    rule = dict.fromkeys(team, careful)
    tropism.report(team, Noisy, against={"rule": rule}, episodes=10, out=tmp_path / "team.html")
    page = (tmp_path / "team.html").read_text()
    assert all(x in page for x in ("agent loses to rule", "Mean return of a2", "a: cue"))
    tropism.report(train(Nim, PPO, 256), Nim, episodes=10, out=tmp_path / "game.html")
    assert "against random play" in (tmp_path / "game.html").read_text()


@pytest.mark.slow
def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(cli.warnings, "formatwarning", cli.warnings.formatwarning)

    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["tropism", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        assert code is None or stopped.value.code == code
        return capsys.readouterr().out if code == 0 else stopped.value.code

    small = "--steps 128 --set rollout_steps=16 --set network.hidden=8"
    assert "Next: tropism evaluate game\n" in run(f"train {TIC_TAC_TOE} {small} --out game")
    run("resume game --steps 256 --set epochs=1")
    assert tropism.load("game")["player_1"].algorithm.epochs == 1
    result = json.loads(run("evaluate game --episodes 4 --json --video game.gif"))
    assert result["by_agent"].keys() == {"player_1", "player_2"}
    assert "Network player: player_1, player_2" in run("inspect game")
    assert "team.member" in run("inspect game --agent player_2")
    assert "--agent" in run("export game", None)
    assert "policy-player_2.onnx" in run("export game --agent player_2")
    (tmp_path / "second.toml").write_text('[fixed]\nplayer_1 = "game"\n')
    run(f"train {TIC_TAC_TOE} {small} --config second.toml --group late=player_2 --out second")
    assert tropism.load("second").groups == {"late": ["player_2"]}
    assert "second" in run("compare game second random --episodes 4 --fixed player_1=random")
    assert "self-play" in run(f"check {TIC_TAC_TOE} --steps 300")
