"""What trees keep of their teachers: `python benchmarks/trees.py [WORD...]`.

Every tree follows its most probable leaf. LunarLander needs `gymnasium[box2d]`. The letters need
`rdata` and Debian's `r-cran-mlbench`, or `--letters FILE` with that package's data.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from scores import EVALUATION_SEED, INVENTORY, TASKS, THERMOSTAT

import tropism

LETTERS = Path("/usr/lib/R/site-library/mlbench/data/LetterRecognition.rda")
SEEDS = range(3)

POLICIES = [  # The task, the teacher's steps, the episodes to score on, and the tree.
    ("CartPole-v1", 100_000, 100, {"depth": 2}),
    (INVENTORY, 300_000, 3000, {"depth": 4}),
    (THERMOSTAT, 300_000, 1000, {"depth": 2, "linear_leaves": True}),
    ("LunarLander-v3", 1_000_000, 100, {"depth": 6}),
]


def distilled(env, steps, episodes, shape, seed):
    teacher = tropism.train(env, tropism.PPO(), steps=steps, seed=seed, progress=False)
    began = time.process_time()
    tree = tropism.distill(teacher, env, seed=seed, progress=False, **shape)
    seconds = time.process_time() - began
    score = TASKS[env].score if env in TASKS else float
    results = (
        tropism.evaluate(x, env, episodes=episodes, seed=EVALUATION_SEED) for x in (teacher, tree)
    )
    return (
        *(score(x.mean) for x in results),
        tree.metrics["agreement"],
        tree.rules().leaves,
        seconds,
    )


def letters(file, seed):
    """Accuracies on the last 4,000 rows: of a network, of a tree, and of one that it has taught."""
    import rdata

    table = rdata.read_rda(file, default_encoding="ascii")["LetterRecognition"]
    x, y = table.drop(columns="lettr").to_numpy(float), table["lettr"].to_numpy(str)
    (x, unseen), (y, answers) = np.split(x, [16_000]), np.split(y, [16_000])
    network = tropism.fit(tropism.Network((256, 256), "relu", dropout=0.1), x, y, seed=seed)
    trees = (
        tropism.SoftTreeClassifier(depth=9, random_state=seed).fit(x, y, probabilities=taught)
        for taught in (None, network.probabilities(x))
    )
    return [np.mean(model.predict(unseen) == answers) for model in (network, *trees)]


def row(name, results, forms):
    cells = [
        f"{statistics.median(column):{form}} ({min(column):{form}} to {max(column):{form}})"
        for column, form in zip(zip(*results, strict=True), forms, strict=True)
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--letters", type=Path, default=LETTERS)
    arguments = parser.parse_args()

    def chosen(name):
        return not arguments.words or any(word.lower() in name.lower() for word in arguments.words)

    print(f"| Task | Teacher | Tree | Agreement | Leaves | Seconds |\n{'|---' * 6}|")
    for env, *rest, shape in POLICIES:
        if chosen(env):
            name = ", ".join([f"`{env}`", *(f"`{key}={value}`" for key, value in shape.items())])
            results = [distilled(env, *rest, shape, seed) for seed in SEEDS]
            row(name, results, [".3f" if env in TASKS else ".1f"] * 2 + [".0%", "d", ".0f"])
    if chosen("letters"):
        print(f"\n| Data | Network | Tree from labels | Tree from the network |\n{'|---' * 4}|")
        row("Letters, `depth=9`", [letters(arguments.letters, seed) for seed in SEEDS], [".1%"] * 3)


if __name__ == "__main__":
    main()
