import numpy as np
import pytest

import tropism
from tropism.envs import env_spec
from tropism.metrics import curves


def logged(offset, env="Plant-v0", length=100, **settings):
    rows = [{"steps": 10 * i, "return": i + offset, "episodes": 1} for i in range(1, length + 1)]
    about = {"algorithm": "ppo", "env": env, "seed": offset, "settings": settings}
    return curves.RunLog("run", about, rows)


def test_seeds_make_a_median_and_a_band_and_settings_make_groups():
    runs = [logged(x, discount=0.9) for x in (0, 1, 7)] + [logged(0, length=50, discount=0.5)]
    figure = curves.draw(runs, "return", "steps")
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["PPO, discount=0.9 (3 runs)", "PPO, discount=0.5"]
    median, short = (line.get_ydata() for line in figure.axes[0].lines)
    np.testing.assert_allclose(median, np.arange(1, 101) + 1)
    assert np.isfinite(short).sum() == 50
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 1000, 1]) == {100, 107}


def test_only_environments_that_are_known_to_be_equal_share_a_curve():
    def labels(*descriptions):
        runs = [
            curves.RunLog(f"run{i}", {"algorithm": "ppo", **x}, [])
            for i, x in enumerate(descriptions)
        ]
        return list(curves.group_runs(runs))

    def plant(price):
        return env_spec.describe(lambda: ("Plant", price), {})

    def priced(price, key):
        return env_spec.describe("Plant-v0", {"price": np.float32(price), "api_key": key})

    assert labels(plant(1), plant(100), plant(1)) == ["PPO, run0 (2 runs)", "PPO, run1"]
    found = labels(priced(1, "old"), priced(100, "old"), priced(1, "new"))
    assert found == ["PPO, price=1.0 (2 runs)", "PPO, price=100.0"]
    undigested = {"env": None, "env_name": "<lambda>", "env_kwargs": {}}
    assert labels(undigested, undigested) == ["PPO, run0", "PPO, run1"]


def test_returns_are_weighted_by_their_episodes():
    rows = [{"steps": 1, "return": 0, "episodes": 3}, {"steps": 2, "return": 8, "episodes": 1}]
    assert curves.binned_curve(curves.RunLog("", {}, rows), "return", "steps", np.array([2])) == [2]


def test_names_stay_text_and_a_missing_metric_is_named(tmp_path):
    runs = [logged(0, env=r"$\nope$"), logged(0, env="<b>")]
    curves.save(curves.draw(runs, "return", "steps"), tmp_path / "curves.svg")
    assert "<b>" not in (tmp_path / "curves.svg").read_text()
    with pytest.raises(tropism.TropismError, match="Did you mean 'return'"):
        curves.draw(runs, "retrun", "steps")
