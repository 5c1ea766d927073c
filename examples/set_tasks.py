"""Problems whose state is a set of things, of which the action picks one.

Importing this module registers:

    applied/AdSlots-v0     4 to 12 slots to sell, with a known optimum
    applied/AdSlots30-v0   the same with 30 slots

`Salesman` is a compiled environment. `score(mean_return)` is 0 for the random policy and 1 for the
optimal one.
"""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from applied_tasks import Task
from gymnasium import spaces


class AdSlots(Task):
    """Sell a day's advertising slots, one to each advertiser in the order in which they call.

    A slot has desktop and mobile views, and the caller bids for each view. Traffic differs from day
    to day, so a slot is large or small only beside the others. The reward is the revenue that the
    choice adds over a random one. Taking the largest reward at each step scores 0.80.
    """

    OPTIMAL, RANDOM, SIZES = 14.8071, 0.0, (4, 12)
    BIDS = np.array([1.0, 3.0, 4.0, 5.0, 6.0, 12.0])
    MARKETS = np.array([[0.25, 0.3, 0.2, 0.12, 0.08, 0.05], [0.08, 0.12, 0.15, 0.2, 0.3, 0.15]])

    observation_space = spaces.Dict(
        slots=spaces.Sequence(spaces.Box(0.0, 12.0, (2,)), stack=True),
        bid=spaces.Box(0.0, 12.0, (1,)),
        market=spaces.Discrete(2),
    )

    def __init__(self, sizes=None, most=32):
        self.sizes, self.action_space = sizes or self.SIZES, spaces.Discrete(most)

    def _start(self):
        rng = self.np_random
        count, self._market = rng.integers(*self.sizes, endpoint=True), rng.integers(2)
        views = 8 * rng.random() + 4 * rng.random(count)
        desktop = views * rng.uniform(0.3, 0.7, count)
        self._slots = np.column_stack([desktop, views - desktop]).astype(np.float32)
        self._bids = np.append(rng.choice(self.BIDS, count, p=self.MARKETS[self._market]), 0)

    def _observe(self):
        bid = np.float32([self._bids[self._t]])
        return {"slots": self._slots, "bid": bid, "market": self._market}

    def step(self, action):
        views = self._slots.sum(1)
        premium = self._bids[self._t] - self.MARKETS[self._market] @ self.BIDS
        reward = float((views[action] - views.sum() / len(views)) * premium)
        self._slots = np.concatenate([self._slots[:action], self._slots[action + 1 :]])
        self._t += 1
        return self._observe(), reward, not len(self._slots), False, {}


class AdSlots30(AdSlots):
    """AdSlots with 30 slots and the same spaces, to score a policy that was trained on fewer."""

    OPTIMAL, SIZES = 72.9986, (30, 30)


@dataclasses.dataclass(frozen=True)
class Salesman:
    """Visit random cities in the unit square and return home. The return is minus the distance.

    With 20 cities, going to the nearest one gives a mean tour of 4.50, and the optimum is 3.84.
    """

    cities: int = 20

    @property
    def observation_space(self):
        return spaces.Dict(
            cities=spaces.Box(0.0, 1.0, (self.cities, 2)),
            action_mask=spaces.MultiBinary(self.cities),
            position=spaces.Box(0.0, 1.0, (2,)),
            home=spaces.Box(0.0, 1.0, (2,)),
        )

    @property
    def action_space(self):
        return spaces.Discrete(self.cities)

    def reset(self, key):
        cities = jax.random.uniform(key, (self.cities, 2))
        unvisited, home = jnp.arange(self.cities) > 0, cities[0]
        state = {"cities": cities, "action_mask": unvisited, "position": home, "home": home}
        return state, state, {}

    def step(self, state, action, key):
        there, unvisited = state["cities"][action], state["action_mask"].at[action].set(False)
        done = ~unvisited.any()
        distance = jnp.linalg.norm(there - state["position"])
        distance += done * jnp.linalg.norm(there - state["home"])
        state = {**state, "action_mask": unvisited, "position": there}
        return state, state, -distance, done, False, {}


for _task in (AdSlots, AdSlots30):
    if (_id := f"applied/{_task.__name__}-v0") not in gym.registry:
        gym.register(_id, entry_point=_task)
