"""The cost of an exported policy: `python benchmarks/deployed.py`, on a quiet machine.

It times one action in C and in ONNX Runtime on one pinned core. It then builds several policies for
a Cortex-M4, and runs their self-tests in QEMU, which examples/cortex_m4/run.py explains.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from applied_tasks import Dispatch, Thermostat
from cortex_m4.run import run_self_test
from set_tasks import AdSlots

CALLS, ROUNDS = 100_000, 5
TIMER = """
#include <stdio.h>
#include <time.h>
#include "policy.h"

int main(void)
{
    policy_state state;
    policy_input input;
    policy_action action;
    struct timespec before, after;
    policy_reset(&state);
    while (fread(&input, sizeof input, 1, stdin)) {
        clock_gettime(CLOCK_MONOTONIC, &before);
        const int valid = policy_act(&state, &input, &action);
        clock_gettime(CLOCK_MONOTONIC, &after);
        const long seconds = after.tv_sec - before.tv_sec;
        printf("%ld\\n", valid ? 1000000000 * seconds + after.tv_nsec - before.tv_nsec : -1);
    }
}
"""
FIRMWARE = {
    "CartPole, 64-64": ("CartPole-v1", tropism.Network()),
    "Thermostat, 32-32": (Thermostat, tropism.Network(hidden=(32, 32))),
    "Thermostat, a tree of depth 3": (Thermostat, tropism.SoftTree(depth=3, linear_leaves=True)),
    "Dispatch, with an LSTM and masks": (Dispatch, tropism.Network(recurrent="lstm")),
    "AdSlots, a pointer into a set": (AdSlots, tropism.Network(pointers={"action": "slots"})),
}


def policy_for(env, network):
    settings = tropism.PPO(network=network)
    return tropism.train(env, settings, steps=4096, eval_episodes=0, progress=False).policy()


def in_c(folder, command):
    program = folder / command.replace(" ", "")
    sources = folder / "timer.c", folder / "policy.c"
    subprocess.run([*command.split(), *sources, "-o", program, "-lm"], check=True)
    return lambda inputs: np.array(subprocess.check_output(program, input=inputs.tobytes()).split())


def in_onnx_runtime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)

    def run(inputs):
        times = []
        for feed in [{"observation": x[None]} for x in inputs]:
            before = time.perf_counter_ns()
            session.run(None, feed)
            times.append(time.perf_counter_ns() - before)
        return np.array(times)

    return run


def latency(folder):
    policy = policy_for("CartPole-v1", tropism.Network())
    policy.export(folder / "policy.c")
    policy.export(folder / "policy.onnx")
    (folder / "timer.c").write_text(TIMER)
    commands = ["gcc -O2", "clang -O2", "gcc -O3 -march=native"]
    runners = {f"C, `{x}`": in_c(folder, x) for x in commands if shutil.which(x.split()[0])}
    runners["ONNX Runtime, from Python"] = in_onnx_runtime(folder / "policy.onnx")
    inputs = np.random.default_rng(0).normal(0, 0.2, (CALLS, 4)).astype("f")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rounds = [[run(inputs).astype(float) for run in runners.values()] for _ in range(ROUNDS)]
    assert np.min(rounds) > 0
    print("| Runs as | Median, µs | 99th percentile, µs |\n|---|---|---|")
    for name, times in zip(runners, np.swapaxes(rounds, 0, 1) / 1000, strict=True):
        print(f"| {name} | {np.median(times):.2f} | {np.percentile(times, 99):.2f} |")


def firmware(folder):
    print("\n| Policy | Flash, bytes | Stack, bytes | Self-test |\n|---|---|---|---|")
    for name, problem in FIRMWARE.items():
        policy_for(*problem).export(folder / "policy.c")
        passed, flash, stack = run_self_test(folder / "policy.c")
        print(f"| {name} | {flash:,} | {stack:,} | {'Passes' if passed else 'Fails'} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for part in latency, firmware:
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(Path(name))
