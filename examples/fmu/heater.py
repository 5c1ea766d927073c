"""A PI controller for Heater.fmu, and a policy beside it: `omc build.mos && python heater.py`.

`python heater.py tune` finds the controller's gains, by minimising the same cost as the policy.
"""

import sys

import numpy as np

import tropism

STEP_SIZE, MOST_POWER = 5.0, 40_000.0


class PI:
    """Proportional and integral action, with an integral that stops while the power saturates."""

    def __init__(self, gain=29_400.0, integral_time=335.0, first_power=480.0):
        self.gain, self.integral_time, self.first_power = gain, integral_time, first_power
        self.reset()

    def reset(self):
        self.integral = self.first_power

    def __call__(self, observation):
        proportional = self.gain * observation["error"]
        if 0 < proportional + self.integral < MOST_POWER:
            self.integral += proportional * STEP_SIZE / self.integral_time
        return {"power": np.clip(proportional + self.integral, 0, MOST_POWER)}


def tune():
    from scipy.optimize import differential_evolution

    def cost(logarithms):
        return -tropism.evaluate(PI(*np.exp(logarithms)), "Heater.fmu", episodes=20, seed=1).mean

    bounds = np.log([(1e3, 1e5), (10, 1e4), (100, MOST_POWER)])
    best = differential_evolution(cost, bounds, popsize=8, maxiter=12, polish=False, rng=0)
    print(np.exp(best.x), best.fun)


def compare():
    train = {f"seed {seed}": seed for seed in range(3)}
    agents = {
        k: tropism.train("Heater.fmu", tropism.PPO(), steps=100_000, seed=x)
        for k, x in train.items()
    }
    print(tropism.compare({"PI": PI(), **agents}, "Heater.fmu", episodes=200))


if __name__ == "__main__":
    tune() if sys.argv[1:] == ["tune"] else compare()
