"""Memory, compilations and checkpoints over a long run: `python benchmarks/long_run.py`.

Each run has default settings, a run folder, and ten times the command line's usual 100k steps.
"""

import tempfile
import time

import jax
import psutil

import tropism
from tropism.agent.checkpointer import Checkpointer

USUAL = 100_000
RUNS = [("CartPole-v1", tropism.PPO()), ("tropism/CartPole-v1", tropism.DQN())]

compilations, checkpoint_seconds = [], []
take_checkpoint = Checkpointer.checkpoint


def timed_checkpoint(*arguments):
    began = time.perf_counter()
    take_checkpoint(*arguments)
    checkpoint_seconds.append(time.perf_counter() - began)


def measure(env, settings):
    readings = []

    def read(row):
        if row["steps"] >= USUAL:
            readings.append((psutil.Process().memory_info().rss / 1e6, sum(compilations)))

    checkpoint_seconds.clear()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        tropism.train(env, settings, steps=10 * USUAL, out=out, callback=read, progress=False)
    share = sum(checkpoint_seconds) / (time.perf_counter() - began)
    (early, compiled), (late, compiled_later) = readings[0], readings[-1]
    return f"{early:.0f} | {late:.0f} | {compiled_later - compiled} | {share:.2%}"


if __name__ == "__main__":
    Checkpointer.checkpoint = timed_checkpoint
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **details: compilations.append("backend_compile" in event)
    )
    print("| Run | MB at 100k steps | MB at 1M | Compilations between | Time in checkpoints |")
    print("|---" * 5 + "|")
    for env, settings in RUNS:
        print(f"| {type(settings).__name__} on `{env}` | {measure(env, settings)} |", flush=True)
