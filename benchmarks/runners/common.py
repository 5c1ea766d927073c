"""What every library's runner shares. `speed.py` starts them: `python RUNNER PATH STEPS SEED`.

It must run on Python 3.8, for Tensorforce.
"""

import json
import resource
import sys
import time

ENVS, LENGTH, EPOCHS, MINIBATCH, RATE = 8, 128, 4, 256, 3e-4
"""On-policy. Actor and critic are separate 64-64 tanh networks."""
ROLLOUT = ENVS * LENGTH
WARM_UP = 2 * ROLLOUT
"""Steps before the clock starts, in which everything is compiled."""

CAPACITY = 50_000
DQN = {"hidden": [64, 64], "batch": 64, "every": 4, "rate": 1e-3, "warmup": 1000}
SAC = {"hidden": [256, 256], "batch": 256, "every": 1, "rate": 3e-4, "warmup": 256}
SMALL_SAC = {"hidden": [64, 64], "batch": 100, "every": 1, "rate": 1e-3, "warmup": 100}
"""Off-policy, with one environment and ReLU."""

OBSERVATION = [0.01, 0.1, -0.02, 0.3]


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def repeated(function, count):
    """The seconds of `count` calls, after a hundred."""
    for _ in range(100):
        function()
    return timed(lambda: [function() for _ in range(count)])


def own_loop(act, observe, reset, step, steps):
    """The seconds that `act` and `observe` take, and the mean of the last ten returns."""
    seconds, returns, observation = 0.0, [0.0], reset()
    for number in range(-WARM_UP, steps):
        began = time.perf_counter()
        action = act(observation)
        acted = time.perf_counter()
        result = step(action)
        stepped = time.perf_counter()
        observe(*result)
        seconds += (acted - began + time.perf_counter() - stepped) * (number >= 0)
        returns[-1] += result[1]
        observation = result[0]
        if result[2] or result[3]:
            observation = reset()
            returns.append(0.0)
    last = returns[-11:-1]
    return seconds, sum(last) / len(last)


def main(paths):
    """Each path takes steps and a seed, and gives seconds, a return or None, and any curve."""
    report(*paths[sys.argv[1]](int(sys.argv[2]), int(sys.argv[3])))


def report(seconds, earned, *curve):
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    earned = None if earned is None else float(earned)
    print(json.dumps({"seconds": seconds, "return": earned, "MB": megabytes, "curve": curve}))
