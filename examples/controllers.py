"""Plain rules for two of the applied tasks, such as a plant might run on today."""

import numpy as np


def reorder(observation):
    """Inventory: whenever the stock is 4 or less, fill it up to 8, whatever the season."""
    stock = int(observation["stock"][0])
    return 8 - stock if stock <= 4 else 0


def thermostat(observation):
    """Thermostat: a proportional controller that ignores the weather."""
    return np.clip([1300 + 100 * (293.15 - observation[0])], 0, 3000)


def noisy(controller, seed, watts=600):
    """A Thermostat controller with Gaussian noise, which shows what other actions lead to."""
    random = np.random.default_rng(seed)
    return lambda seen: np.clip(controller(seen) + random.normal(0, watts), 0, 3000)
