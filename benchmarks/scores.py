"""What default settings learn, over three seeds: `python benchmarks/scores.py [WORD...]`.

Only rows whose names hold all the words are run. Finished runs are kept in `benchmarks/.results`,
so the command goes on where it stopped; delete that folder to measure afresh.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from pathlib import Path

import tropism

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))
from applied_tasks import TASKS  # noqa: E402

SEEDS = (0, 1, 2)
EVALUATION_SEED = 1000


@dataclasses.dataclass(frozen=True)
class Row:
    env: str
    steps: int
    episodes: int
    settings: object = tropism.PPO()
    test_env: str | None = None

    @property
    def name(self):
        words = [type(self.settings).__name__, self.settings.network.recurrent, "on", self.env]
        return " ".join(filter(None, words)) + f", played on {self.test_env}" * bool(self.test_env)

    def measure(self, seed):
        began = time.process_time()
        agent = tropism.train(self.env, self.settings, steps=self.steps, seed=seed, progress=False)
        seconds = time.process_time() - began
        env = self.test_env or self.env
        result = tropism.evaluate(agent, env, episodes=self.episodes, seed=EVALUATION_SEED)
        score = TASKS[env].score if env in TASKS else float
        error = score(result.mean + result.stderr) - score(result.mean)
        return {"score": score(result.mean), "stderr": error, "seconds": seconds}


def remembering(kind, cell):
    return kind(network=tropism.Network(recurrent=cell))


ROWS = [
    Row("applied/Inventory-v0", 299_000, 3000),
    Row("applied/Thermostat-v0", 299_000, 1000),
    Row("applied/Dispatch-v0", 299_000, 1000, remembering(tropism.PPO, "lstm")),
    Row("applied/Dispatch-v0", 299_000, 1000, remembering(tropism.PPO, "gru")),
    Row("applied/Dispatch-v0", 299_000, 1000),
    Row("CartPole-v1", 99_000, 100),
    Row("tropism/CartPole-v1", 99_000, 100),
    Row("tropism/CartPole-v1", 99_000, 100, test_env="CartPole-v1"),
    Row("tropism/Catch-v0", 99_000, 500),
]


def result_of(row, seed):
    file = HERE / ".results" / f"{row.name.replace('/', ' ')} {seed}.json"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        text = json.dumps(row.measure(seed))
        file.write_text(text)
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    print("| Run | Steps | Median | Seeds 0, 1, 2 | Standard error | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for row in ROWS:
        if all(word in row.name for word in words):
            results = [result_of(row, seed) for seed in SEEDS]
            scores = [result["score"] for result in results]
            form = ".3f" if max(map(abs, scores)) < 10 else ".1f"
            cells = [
                row.name,
                f"{row.steps // 1000}k",
                f"{statistics.median(scores):{form}}",
                ", ".join(f"{score:{form}}" for score in scores),
                f"{max(result['stderr'] for result in results):{form}}",
                f"{statistics.median(result['seconds'] for result in results):.0f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
