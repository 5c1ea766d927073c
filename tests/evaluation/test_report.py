"""The page that `report` writes, in a real browser."""

import os
import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests import set_support
from tests.support import SMALL, UNIT, Tangle, train
from tropism import TropismError

HOSTILE = '<img src="x.png" onerror="window.hacked=1"></td>{{ 7*7 }}$\\frac$ 水位'


class Follow(gym.Env):
    """Pays for matching one of two readings. With a `shift`, it pays for another action."""

    observation_space, action_space = spaces.Dict({HOSTILE: UNIT, "noise": UNIT}), UNIT

    def __init__(self, shift=0.0, api_key=None):
        self.shift = shift

    def observe(self):
        self.target, noise = self.np_random.uniform(-1, 1, (2, 1))
        return {HOSTILE: self.target, "noise": noise}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.t = -abs(action - self.target - self.shift)[0], self.t + 1
        return self.observe(), reward, False, self.t == 6, {HOSTILE: 1.0, "trip": 0}


@pytest.fixture(scope="module")
def agent():
    agent = tropism.Agent(tropism.PPO(network=SMALL), Follow.observation_space, UNIT)
    episodes = tropism.record(lambda x: x[HOSTILE], Follow, episodes=60)
    tropism.imitate(agent, episodes, gradient_steps=400, progress=False)
    return train(Follow, agent, 1000)


@pytest.fixture
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None and not os.environ.get("TROPISM_TEST_BROWSER"):
        pytest.skip("Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so that the browser's own services reach nothing either.
        options = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=options)


@pytest.mark.slow
def test_the_page_in_a_browser(agent, browser, tmp_path):
    rivals = {HOSTILE: lambda x: np.zeros(1), "biased": lambda x: np.clip(x[HOSTILE] + 0.5, -1, 1)}
    result = tropism.report(
        agent,
        Follow,
        against=rivals,
        out=(file := tmp_path / "report.html"),
        limits={HOSTILE: 5, "trip": 0.2},
        sweep={"shift": [0, 0.5]},
        episodes=40,
        env_kwargs={"api_key": "hunter2"},
    )
    page, requests, errors = browser.new_page(viewport={"width": 400, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", errors.append)
    page.goto(file.as_uri())
    assert [x for x in requests if not x.startswith("data:")] == [file.as_uri()]
    assert (errors, page.evaluate("window.hacked"), page.locator("script").count()) == ([], None, 0)
    assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 6
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert "hunter2" not in file.read_text("utf-8")

    assert page.locator("#verdict .good").all_text_contents() == [
        result.verdict("agent", HOSTILE),
        result.verdict("agent", "biased"),
        "agent keeps the limit of 0.2 on trip, with 0 an episode (95% interval 0 to 0.0881).",
    ]
    assert page.locator("#verdict .bad").all_text_contents()[:2] == [
        f"agent breaks the limit of 5 on {HOSTILE}, with 6 an episode (95% interval 6 to 6).",
        "agent loses to biased at 1 of 2 points swept: shift = 0.5.",
    ]
    assert page.locator("#fields th").all_text_contents() == [HOSTILE, "noise"]
    used, unused = (float(x[:-1]) for x in page.locator("#fields td:not(.bar)").all_text_contents())
    assert used == pytest.approx(100 / 3, abs=8)  # The mean distance of two uniform numbers.
    assert unused < 4
    assert "use=imitate, episodes=60, steps=360" in page.locator("#reproduction").text_content()

    shown = [float(x) for x in page.locator("#worst .return").all_text_contents()]
    assert shown == pytest.approx(sorted(result["agent"].returns)[:3], rel=1e-5)
    env, policy, total = Follow(), agent.policy(), 0
    observation, _ = env.reset(seed=int(page.locator("#worst .seed").first.text_content()))
    for _ in range(6):
        observation, reward, *_ = env.step(policy(observation))
        total += reward
    assert total == pytest.approx(shown[0], rel=1e-5)


@pytest.mark.parametrize(
    ("env", "network"), [(Tangle(), SMALL), (set_support.Plant(), set_support.Plant.DECLARED)]
)
def test_masks_and_sets_are_reported(env, network, tmp_path):
    agent = tropism.Agent(tropism.PPO(network=network), env.observation_space, env.action_space)
    tropism.report(agent, env, out=tmp_path / "a.html", episodes=3)
    page = (tmp_path / "a.html").read_text("utf-8")
    assert page.count("<img") == 4
    assert "No rival was given" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "agent.safetensors"}, r"must end in \.html"),
        ({"limits": {"trips": 0}}, "Did you mean 'trip'"),
        ({"against": {"agent": len}}, "Give another name"),
    ],
)
def test_bad_arguments_are_refused(agent, options, message, tmp_path):
    with pytest.raises(TropismError, match=message):
        tropism.report(agent, Follow, **{"out": tmp_path / "a.html", "episodes": 2, **options})
