"""A problem with a limit on a cost, whose optimum within that limit is known.

Importing this module registers `applied/Milling-v0`.
"""

import gymnasium as gym
import numpy as np
from applied_tasks import Task
from gymnasium import spaces
from scipy.stats import binom


class Milling(Task):
    """Run a milling machine for a 40-hour week, within a limit on the operator's noise dose.

    Each hour, change the cutter (action 0) or cut at feed 1 to 4. The hour's order has one of three
    margins. A fast feed earns more, uses more power and wears the cutter, and a worn cutter earns
    less. `info["cost"]` is the hour's dose, which grows with feed and wear, times `cost_scale`.

    `OPTIMAL` is the best return with a mean weekly dose of at most `LIMIT`, where one more unit of
    dose would buy `PRICE`. Without the limit, the best policy earns 313.8 at a dose of 19.5.
    """

    OPTIMAL, RANDOM, HORIZON, LIMIT, PRICE = 253.5703, 136.8217, 40, 6.0, 17.3
    MARGINS, WORN_OUT, WEAR_CHANCE = np.array([1.5, 3.0, 6.0]), 9, 0.2

    action_space = spaces.Discrete(5)
    observation_space = spaces.Dict(
        wear=spaces.Box(0, WORN_OUT, (1,)),
        order=spaces.Discrete(3),
        hours_left=spaces.Box(0, HORIZON, (1,)),
    )

    def __init__(self, cost_scale=1.0):
        self.cost_scale = cost_scale

    @classmethod
    def hour(cls, order, wear, feed):
        """Return the profit and the dose."""
        profit = feed * (cls.MARGINS[order] * (1 - 0.04 * wear) - 0.25 * feed)
        return profit if feed else -8.0, feed**2 * (2 + wear) / 100

    @staticmethod
    def seen(order, wear, hours_left):
        return {"wear": np.float32([wear]), "order": order, "hours_left": np.float32([hours_left])}

    def _start(self):
        self._wear, self._orders = 0, self.np_random.integers(3, size=self.HORIZON + 1)

    def _observe(self):
        return self.seen(self._orders[self._t], self._wear, self.HORIZON - self._t)

    def step(self, action):
        reward, dose = self.hour(self._orders[self._t], self._wear, action)
        worn = self._wear + int(self.np_random.binomial(action, self.WEAR_CHANCE))
        self._wear, self._t = min(worn, self.WORN_OUT) if action else 0, self._t + 1
        info = {"cost": float(dose * self.cost_scale)}
        return self._observe(), float(reward), self._t == self.HORIZON, False, info

    @classmethod
    def expected(cls, policy):
        """Return the exact mean return and unscaled dose of a deterministic policy."""
        levels = np.arange(cls.WORN_OUT + 1)
        chances = [binom.pmf(range(feed + 1), feed, cls.WEAR_CHANCE) for feed in range(5)]
        values = np.zeros((len(levels), 2))
        for hours_left in range(1, cls.HORIZON + 1):
            following, values = values, np.zeros_like(values)
            for order, wear in np.ndindex(3, len(levels)):
                feed = policy(cls.seen(order, wear, hours_left))
                after = np.minimum(wear + levels[: feed + 1], cls.WORN_OUT) * (feed > 0)
                values[wear] += (cls.hour(order, wear, feed) + chances[feed] @ following[after]) / 3
        return tuple(values[0].tolist())


gym.register("applied/Milling-v0", Milling)
