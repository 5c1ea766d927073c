"""A log gives the same episodes however it was saved, or else a message that says where."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, Scripted
from tropism import TropismError, TropismWarning
from tropism.data.episodes import as_lists
from tropism.spaces.problem import Problem

CLEAN = """\
time,batch,level,temp,valve,profit
2024-03-01 23:40,9,1.5,1200.25,0.5,1
2024-03-01 23:50,9,2.5,1300.5,0.25,-2
2024-03-02 00:00,9,3.5,1400.75,1,3
2024-03-02 00:10,10,4.5,900,0,4
2024-03-02 00:20,10,5.5,800,0.75,5
"""
HEADER, *ROWS = CLEAN.splitlines()
NAMES = {"observations": ["level", "temp"], "actions": ["valve"], "reward": "profit"}


def episode(seen, valves, rewards, terminated=True, **others):
    return {
        "observations": [{"level": x, "temp": y} for x, y in seen],
        "actions": [{"valve": x} for x in valves],
        "rewards": rewards,
        "terminated": terminated,
        **others,
    }


FIRST = [(1.5, 1200.25), (2.5, 1300.5), (3.5, 1400.75)]
EXPECTED = [
    episode([*FIRST, FIRST[-1]], [0.5, 0.25, 1], [1, -2, 3]),
    episode([(4.5, 900), (5.5, 800), (5.5, 800)], [0, 0.75], [4, 5]),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SHUFFLED = [ROWS[i] for i in (3, 1, 4, 2, 0)]


@pytest.fixture
def read(tmp_path):
    def from_text(text, saved_as="utf-8", **options):
        (path := tmp_path / "plant.csv").write_bytes(text.encode(saved_as))
        return tropism.read_log(path, **{**NAMES, "episode": "batch", **options})

    return from_text


def dated(form, rows=SHUFFLED):
    stamps = (datetime.datetime.fromisoformat(row[:16]).strftime(form) + row[16:] for row in rows)
    return "\n".join([HEADER, *stamps])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1200,", "1.200,").replace("1300,", "1\u00a0300,"),
        CLEAN.replace("1200.25", '"1,200.25"').replace("-2", "\u22122"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'sep=;\nLine 3, "level and temp\nExported;2024\n\n' + GERMAN,
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("\n", ",,\n").replace(",", " , "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(HEADER, "Timestamp,BATCH,Level (m),Temp [°C],Valve,Profit"),
        "\n".join([HEADER, ",,m,°C,m3/h,EUR", *ROWS[:3], HEADER, *ROWS[3:]]),
        "\n".join([HEADER, *SHUFFLED, ROWS[1]]),
        "\n".join(line.partition(",")[2] for line in CLEAN.splitlines()),
        CLEAN.replace(",10,4.5", ",10.0,4.5"),
        dated("%d.%m.%Y %H:%M:%S"),
        dated("%d/%m/%Y %H:%M", ROWS)
        .replace("/03/", "/01/")
        .replace("01/01", "13/01")
        .replace("02/01", "14/01"),
        dated("%d.%m.%y %H:%M"),
        dated("%Y/%m/%d %H:%M"),
        dated("%d-%b-%Y %I:%M %p"),
        dated("%Y-%m-%dT%H:%M:%S+01:00"),
        dated("%d.%m.%Y,%H:%M").replace("time", "Date,Time"),
        dated("%H:%M", ROWS),
    ],
)
def test_text_as_people_save_it_gives_the_same_episodes(read, text):
    assert read(text) == EXPECTED


def test_other_encodings(read):
    text = CLEAN.replace("temp", "temp (°C)")
    assert read(text, "cp1252") == read(text, "utf-16", encoding="utf-16") == EXPECTED
    with pytest.raises(TropismError, match="Give its encoding"):
        read(text, "utf-16")


def test_frames_and_their_files_give_the_same_episodes(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["time"]).iloc[[4, 2, 0, 1, 3]]
    frame.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)
    indexed = frame.set_index("time"), frame.set_index(["batch", "time"])
    kinds = frame.astype(str), frame.convert_dtypes(), frame.astype({"batch": "category"})
    for source in (frame, *indexed, *kinds, tmp_path / "a.parquet", tmp_path / "a.xlsx"):
        assert tropism.read_log(source, **NAMES, episode="batch") == EXPECTED
    frame.astype({"level": object}).replace(3.5, "Bad").to_excel(tmp_path / "b.xlsx", startrow=2)
    with pytest.raises(TropismError, match="row 5, column 'level': 'Bad'"):
        tropism.read_log(tmp_path / "b.xlsx", **NAMES, episode="batch")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("2.5", "Bad"), "row 5, column 'level': 'Bad' is no valid"),
        (CLEAN.replace(",0.25,", ",,"), "row 3, column 'valve': the empty cell"),
        (CLEAN.replace(",-2", ",inf"), "row 3, column 'profit'"),
        (CLEAN.replace(",-2", ",-2,5"), "row 3, column 7: '5' lies beyond the header"),
        (GERMAN.replace("2,5", "2.5"), "row 3, column 'level': '2.5' has another decimal mark"),
        ("batch;level;temp;valve;profit\n1;2;1.200;1;1", "row 2, column 'temp': '1.200' may have"),
        (CLEAN.replace("23:50", "23:40"), "row 3, column 'time': .* is also the time of another"),
        (CLEAN.replace("2024-03-01 23:50", "soon"), "row 3, column 'time': 'soon' is no time"),
        (CLEAN + ",,,,Total,11", "row 7, column 'batch': the empty cell must name"),
        (dated("%m/%d/%Y %H:%M"), "column 'time': .* may have the day or the month first"),
        (dated("%H:%M"), "may be before or after midnight"),
        (dated("").replace("time", "x"), "row 4, column 'batch': '10' comes again"),
        (
            "n,batch,level,temp,valve,profit\n2,a,0,0,0,0\n1,a,0,0,0,0\n3,a,0,0,0,0",
            "row 3, column 'n'",
        ),
        (CLEAN.replace("profit", "proft"), "no column 'profit'. Did you mean 'proft'"),
        (CLEAN.replace("time", "level"), r"may be 'level' \(column 1\) and 'level' \(column 3\)"),
        (HEADER, "no rows below its header"),
        ("", "is a header with the columns"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, text, message):
    with pytest.raises(TropismError, match=message):
        read(text)


def test_options_settle_what_is_unclear(read):
    assert read(dated("%m/%d/%Y %H:%M"), day_first=False) == EXPECTED
    text = "batch;level;temp;valve;profit\n1;Bad;1.200;on;1\n2;1;1;1;1"
    found, _ = read(text, decimal=",", missing=["level"], info=["temp"])
    assert np.isnan(found["observations"][0]["level"])
    assert (found["infos"], found["actions"]) == ([{}, {"temp": 1200}], [{"valve": 1}])


def test_no_step_spans_a_gap(read):
    text = CLEAN.replace(",10,", ",9,").replace("00:10", "00:30").replace("00:20", "00:40")
    with pytest.warns(TropismWarning, match="row 5, column 'time': time has passed"):
        found = read(text)
    assert found == [episode(FIRST, [0.5, 0.25], [1, -2], False), EXPECTED[1] | {"first_step": 5}]


def test_the_ways_for_an_episode_to_end(read):
    cut = episode(FIRST, [0.5, 0.25], [1, -2], False)
    assert read(CLEAN, terminated=False)[0] == cut
    assert read(CLEAN.replace("1400.75,1,3", "1400.75,,"))[0] == cut | {"terminated": True}
    (whole,) = read(CLEAN, episode=None)
    assert (whole["rewards"], whole["terminated"]) == ([1, -2, 3, 4], False)
    flags = ["done", "no", "", "TRUE", "0", "1"]
    text = "\n".join(map(",".join, zip(CLEAN.splitlines(), flags, strict=True)))
    assert read(text, episode=None, terminated="done") == EXPECTED


def bound(frame, observation_space, **options):
    options = {"observations": list(frame)[:-1], "actions": list(frame)[-1:], **options}
    env = Scripted(observation_space=observation_space)
    episodes = tropism.read_log(pd.DataFrame(frame), **options, terminated=True)
    (lists,) = as_lists(Problem.of(env), episodes, needs_rewards=False, needs_mask=False)
    return lists["observations"][0]


def test_columns_fill_the_fields_that_they_name():
    pair, one = spaces.Box(0, 9, (2,)), spaces.Box(0, 9, (1,))
    space = spaces.Dict(tank=spaces.Dict(level=one), flow=pair, run_mode=spaces.Discrete(5))
    frame = {"Flow 10": [1], "flow_9": [2], "Level (m)": [3], "Run mode": [4], "act": [0]}
    expected = {"flow": [2, 1], "run_mode": 4, "tank": {"level": [3]}}
    np.testing.assert_equal(bound(frame, space), expected)
    np.testing.assert_equal(bound(frame, spaces.Box(0, 9, (2, 2))), [[1, 2], [3, 4]])
    named = {"x": ["Run mode", "Level"]}
    np.testing.assert_equal(bound(frame, spaces.Dict(x=pair), observations=named), {"x": [4, 3]})
    with pytest.raises(TropismError, match=r"observation\.x has 2 numbers, but the log gives 0"):
        bound(frame, spaces.Dict(x=pair))
    with pytest.raises(TropismError, match="has 2 numbers, but the log gives 4"):
        bound(frame, pair)


def test_a_policy_from_a_log_runs_on_the_simulator():
    fields = spaces.Dict(temp=spaces.Box(0, 99, (1,)), level=spaces.Box(0, 99, (1,)))
    env = Scripted(
        observe=lambda t: {"temp": [50], "level": [10 + 40 * t]},
        pay=lambda action, t: float(action == (t == 2)),
        observation_space=fields,
    )
    level, temp = np.random.default_rng(0).uniform(0, 99, (2, 600))
    frame = pd.DataFrame({"Level": level, "Temp": temp, "valve": level > 70, "profit": 1})
    agent = tropism.Agent(tropism.PPO(network=SMALL), fields, env.action_space)
    tropism.imitate(agent, tropism.read_log(frame, **NAMES), gradient_steps=300, progress=False)
    assert tropism.evaluate(agent, env, episodes=1).mean == 3
    with pytest.raises(TropismError, match=r"at step 0 \(row 0 of the log\): action"):
        tropism.imitate(agent, tropism.read_log(frame.assign(valve=7), **NAMES))


def levels(**columns):
    frame = pd.DataFrame({"level": [0, 1, 2, 3], "valve": 0, **columns})
    seen = [x for x in frame if x in ("level", "T", "Time (min)")]
    (found,) = tropism.read_log(frame, observations=seen, actions="valve")
    return [x["level"] for x in found["observations"]]


def test_only_a_clock_reorders_the_rows():
    stamps = pd.date_range("2024-01-01", periods=4, freq="min")[::-1]
    assert levels(T=[22, 20, 23, 21]) == levels(hours_left=[4, 3, 2, 1]) == [0, 1, 2, 3]
    for column in (stamps.astype(str), pd.Series(list(stamps), dtype=object)):
        assert levels(Zeit=column) == [3, 2, 1, 0]
    noon = ["12:01:00 PM", "12:00:00 PM", "11:59:00 AM", "11:58:00 AM"]
    assert levels(t=[3, 2, 1, 0]) == levels(ts=noon) == [3, 2, 1, 0]
    due = ["2024-03-09", "2024-01-01", "2024-01-02", "2025-01-01"]
    for columns in ({"Time (min)": [4, 3, 2, 1]}, {"due": due}):
        with pytest.raises(TropismError, match=r"row 1, .* is less than in the row above"):
            levels(**columns)


def test_rows_and_cells_that_are_no_data(read):
    with pytest.raises(TropismError, match=r"row 3, .* marks a row that is no step"):
        levels(note=["", "", "", "Total"])
    with pytest.raises(TropismError, match=r"row 0, column 'T': .* is several values"):
        levels(T=[np.zeros(2)] * 4)
    with pytest.raises(TropismError, match="row 2, column 'level': 'Bad'"):
        read("level,temp,valve,profit\nBad,Bad,Bad,Bad\n1,1,1,1", episode=None)
    with pytest.raises(TropismError, match="row 3, column 'level': '25%'"):
        read(CLEAN.replace("2.5", "25%"), missing=["level"])
    with pytest.warns(TropismWarning, match="row 4, column 'trip': the flag is still on"):
        read(
            "level,temp,valve,profit,trip\n1,1,1,1,0\n1,1,1,1,1\n1,1,1,1,1",
            episode=None,
            terminated="trip",
        )
