"""Progress, interrupts and results in a real Jupyter kernel, and the example notebook."""

import base64
import io
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import nbformat
import numpy as np
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

import tropism
from tropism.evaluation.appraise import Appraisal
from tropism.evaluation.check import Findings
from tropism.evaluation.compare import Comparison
from tropism.evaluation.estimate import Estimate
from tropism.evaluation.gradients import Gradients
from tropism.evaluation.sweep import Sweep
from tropism.experiments.train_many import Agents
from tropism.experiments.tune_report import Trial, Tuning
from tropism.explain.rules import Explanation
from tropism.metrics.notebook import Curve
from tropism.metrics.statistics import Summary
from tropism.utils.html import html_table

EXAMPLE = Path(__file__).parents[1] / "examples" / "notebook.ipynb"
MARKUP = "<script>$a$ & 'b'</script>"


def cells(html):
    """Parse a table strictly, and return the text of its cells."""
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


def picture(data):
    return matplotlib.image.imread(io.BytesIO(base64.b64decode(data["image/png"])))


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    """Return the arguments of a kernel that keeps its files in a temporary folder."""
    folder = tmp_path_factory.mktemp("jupyter")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(folder))
        patch.setenv("JUPYTER_PLATFORM_DIRS", "1")
        yield folder


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, interrupt_if=lambda messages: False):
        """Run a cell, and return its outputs' messages. It is interrupted as by the button."""
        messages, interrupted = [], False

        def receive(message):
            nonlocal interrupted
            if message["msg_type"] not in ("status", "execute_input"):
                messages.append({"type": message["msg_type"], **message["content"]})
            if not interrupted and interrupt_if(messages):
                interrupted = True
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=receive, timeout=180)
        return messages

    def value(self, code):
        messages = self.run(code)
        assert not of_type("error", messages)
        return of_type("execute_result", messages)[0]["data"]


def of_type(kind, messages):
    return [x for x in messages if x["type"] == kind]


def has_a_redrawn_curve(messages):
    return any("image/png" in x["data"] for x in of_type("update_display_data", messages))


def has_a_curve(messages):
    return any("image/png" in x["data"] for x in of_type("display_data", messages))


@pytest.fixture(scope="module")
def kernel(connection):
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=str(connection))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        kernel = Kernel(manager, client)
        setup = "import sys, tropism; ppo = tropism.PPO(network={'hidden': (8,)}, epochs=1)"
        assert kernel.value(f"{setup}; sys.prefix")["text/plain"] == repr(sys.prefix)
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.long
def test_progress_is_updated_in_place_and_an_interrupt_returns_the_agent(kernel):
    train = "agent = tropism.train('CartPole-v1', ppo, steps=10**9)"
    messages = kernel.run(train, has_a_redrawn_curve)
    assert not of_type("error", messages)
    bar, curve = of_type("display_data", messages)
    updates = of_type("update_display_data", messages)
    assert {x["transient"]["display_id"] for x in updates} == {
        x["transient"]["display_id"] for x in (bar, curve)
    }
    assert "<progress" in bar["data"]["text/html"]
    pictures = [x["data"] for x in [curve, *updates] if "image/png" in x["data"]]
    assert pictures[0] != pictures[-1]
    assert picture(pictures[-1]).std() > 0
    said = "".join(x["text"] for x in of_type("stream", messages))
    steps = int(re.search(r"interrupted after ([\d,]+) steps", said)[1].replace(",", ""))

    assert ["Steps", f"{steps:,}"] in cells(kernel.value("agent")["text/html"])
    further = "before = agent.updates; tropism.train('CartPole-v1', agent, steps=2000)"
    check = f"agent.steps >= {steps + 2000} and agent.updates > before"
    assert kernel.value(f"{further}\n{check}")["text/plain"] == "True"
    assert (
        "Mean return"
        in kernel.value("tropism.evaluate(agent, 'CartPole-v1', episodes=2)")["text/html"]
    )
    assert kernel.run("_ = tropism.train('CartPole-v1', ppo, steps=2000, progress=False)") == []


@pytest.mark.slow
@pytest.mark.long
def test_an_interrupt_ends_a_loop_of_runs_and_the_folder_resumes(kernel):
    loop = "agents = []\nfor i in 'ab':\n"
    loop += "    agents.append(tropism.train('CartPole-v1', ppo, steps=10**9, out=i))"
    messages = kernel.run(loop, has_a_curve)
    assert [x["ename"] for x in of_type("error", messages)] == ["KeyboardInterrupt"]
    assert "tropism.resume(" in "".join(x["text"] for x in of_type("stream", messages))
    resumed = kernel.run("agent = tropism.resume('a')", has_a_curve)
    assert not of_type("error", resumed)
    check = (
        "len(agents), agent.steps >= agents[0].steps > 0, tropism.load('a').steps == agent.steps"
    )
    assert kernel.value(check)["text/plain"] == "(1, True, True)"


@pytest.mark.slow
@pytest.mark.long
def test_the_example_notebook_runs(connection):
    notebook = nbformat.read(EXAMPLE, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    resources = {"metadata": {"path": str(connection)}}
    NotebookClient(notebook, timeout=300, resources=resources).execute()
    _, agent, evaluation, comparison, sweep, rules, explanation = (x.outputs for x in code)
    bar, curve = (x.data for x in agent if x.output_type == "display_data")
    assert 'value="1.0"' in bar["text/html"]
    assert picture(curve).std() > 0
    assert picture(rules[-1].data).std() > 0
    for outputs in (agent, evaluation, comparison, sweep, explanation):
        assert len(cells(outputs[-1].data["text/html"])) > 1
    assert "agent beats rule" in comparison[-1].data["text/html"]


def results():
    returns, flags = np.array([1.0, 3.0]), np.zeros(2, bool)
    evaluation = tropism.Evaluation(returns, np.ones(2, int), flags, None, flags, {MARKUP: returns})
    comparison = Comparison({MARKUP: evaluation, "b": evaluation}, paired=True)
    summary, agents = Summary(MARKUP, [1.0, 3.0]), Agents()
    agents.summaries = [summary, Summary("failed", [np.nan, 1.0])]
    trial = Trial(0, "complete", {10: 2.0}, 10, {"activation": MARKUP}, MARKUP)
    yield evaluation, [f"Mean sum of {MARKUP}", "2"]
    yield comparison, [MARKUP, "2 ± 1", "1.1", "0%"]
    yield comparison.difference(MARKUP, "b"), ["+0", "+0 to +0"]
    yield Sweep({"g": [MARKUP]}, [{"g": MARKUP}], [comparison]), [MARKUP, "2 ± 1", "2 ± 1"]
    yield Findings(["a fact"], [MARKUP], []), ["Warnings", MARKUP]
    yield Estimate(2.0, 1.0, 3.0, 0.5, 0.95, 100), ["95% interval", "1 to 3"]
    yield summary, [MARKUP, "2", "2", "-10.7062 to 14.7062", "1, 3"]
    yield agents, ["failed", "2", "nan", "", "nan, 1"]
    yield trial, ["0", "complete", "2", MARKUP]
    yield Tuning(tropism.PPO(), [trial], summary, summary, 0.0), ["0", "complete", "2", MARKUP]
    yield Gradients({"loss": 0.5}, {MARKUP: np.array([3.0, 4.0])}), [f"norm of {MARKUP}", "5"]
    yield Appraisal(1, None, {MARKUP: np.ones(1)}, {}, {}), [f"Probabilities of {MARKUP}", "[1.]"]
    yield Explanation([(MARKUP, True)], 1, ["x = 1"], [MARKUP]), [f"{MARKUP}?", "Yes", "x = 1"]


@pytest.mark.parametrize(
    ("result", "row"), [pytest.param(*x, id=type(x[0]).__name__) for x in results()]
)
def test_a_result_is_a_table_with_its_text_escaped(result, row):
    html = result._repr_html_()
    assert row in cells(html)
    assert "<script" not in html


def test_a_team_is_a_table_of_its_groups():
    from tests.support import train
    from tests.team_support import Noisy

    ppo = tropism.PPO(network={"hidden": (8,)}, rollout_steps=16, epochs=1)
    team = train(Noisy, ppo, 16, envs=1, groups={"lead": ["a0"]})
    assert ["Group lead", "a0"] in cells(team._repr_html_())


def test_a_long_table_is_cut_and_says_so():
    html = html_table(["n"], [[i] for i in range(5000)])
    assert len(cells(html)) == 101
    assert "the first 100 of 5,000 rows" in html


def test_a_curve_keeps_a_bounded_number_of_means():
    curve = Curve()
    for steps in range(1000, 5_000_001, 1000):
        curve.add(steps, 3 * steps)
    steps, values = curve.points()
    assert 100 <= len(steps) <= 200
    assert steps[0] < 50_000 < 4_950_000 < steps[-1]
    np.testing.assert_allclose(values, 3 * steps)
