"""A policy for random 6x6 job shops, against job-shop-lib's dispatching rules.

    pip install job-shop-lib        # in an environment of its own, since it pins protobuf
    python benchmarks/job_shop.py [STEPS] [SEED]

The library's `Dispatcher` is the simulator. Durations are from 1 to 10, as in ft06.
"""

import itertools
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from job_shop_lib import JobShopInstance
from job_shop_lib.benchmarking import load_benchmark_instance
from job_shop_lib.dispatching import Dispatcher, filter_dominated_operations
from job_shop_lib.dispatching.rules import DispatchingRuleSolver, DispatchingRuleType

import tropism

SIZE = 6


def random_instance(rng):
    routes = [rng.permutation(SIZE).tolist() for _ in range(SIZE)]
    return JobShopInstance.from_matrices(rng.integers(1, 11, (SIZE, SIZE)).tolist(), routes)


class JobShop(gym.Env):
    """Dispatches the next operation of one unfinished job. The return is minus the makespan.

    A job is described by the waiting time and duration of its next operation, the work and the
    operations that it has left, and for the machines of its next two operations, when each is free
    and how much work it has left.
    """

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(-np.inf, np.inf, (10,)), stack=True),
        ahead=spaces.Box(0.0, np.inf, ()),
    )
    action_space = spaces.Discrete(SIZE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shop = options["instance"] if options else random_instance(self.np_random)
        self.dispatcher = Dispatcher(self.shop, filter_dominated_operations)
        self.load, self.makespan = list(self.shop.machine_loads), 0
        return self._observe()

    def _observe(self):
        dispatcher, rows, legal = self.dispatcher, [], []
        available, now = dispatcher.available_operations(), dispatcher.current_time()
        self.ready = dispatcher.raw_ready_operations()
        for operation in self.ready:
            left = self.shop.jobs[operation.job_id][operation.position_in_job :]
            legal.append(any(operation is x for x in available))
            row = [dispatcher.start_time(operation, operation.machine_id) - now, operation.duration]
            row += [sum(x.duration for x in left), len(left), legal[-1]]
            row += [left[1].duration if left[1:] else 0]
            for step in left[:2]:
                row += [dispatcher.machine_next_available_time[step.machine_id] - now]
                row += [self.load[step.machine_id]]
            rows.append(row + [0] * (10 - len(row)))
        observation = {"jobs": np.float32(rows), "ahead": np.float32(self.makespan - now)}
        return observation, {"action_mask": np.array(legal)}

    def step(self, action):
        operation = self.ready[action]
        self.dispatcher.dispatch(operation, operation.machine_id)
        self.load[operation.machine_id] -= operation.duration
        before, self.makespan = self.makespan, self.dispatcher.schedule.makespan()
        observation, info = self._observe()
        return observation, before - self.makespan, not self.ready, False, info


def makespan(policy, instance):
    env, done = JobShop(), False
    observation, info = env.reset(options={"instance": instance})
    while not done:
        observation, _, done, _, info = env.step(policy(observation, info))
    return env.makespan


def compare(policy):
    rng, ft06 = np.random.default_rng(12345), load_benchmark_instance("ft06")
    fresh = [random_instance(rng) for _ in range(100)]
    jobs = [[(x.duration, x.machine_id) for x in job] for job in ft06.jobs]
    orders = (np.array(order) for order in itertools.permutations(jobs))
    reordered = [JobShopInstance.from_matrices(*x.transpose(2, 0, 1).tolist()) for x in orders]
    solvers = {"policy": lambda instance: makespan(policy, instance)}
    for rule in DispatchingRuleType:
        solvers[rule.value] = lambda x, rule=rule: DispatchingRuleSolver(rule)(x).makespan()
    print("| Dispatcher | 100 fresh instances | ft06, in all 720 orders |\n|---|---|---|")
    for name, solve in solvers.items():
        mean, on_ft06 = np.mean([*map(solve, fresh)]), [*map(solve, reordered)]
        print(f"| {name} | {mean:.2f} | {min(on_ft06)} to {max(on_ft06)} |")


def main(steps="1M", seed=0):
    began, network = time.monotonic(), tropism.Network(pointers={"action": "jobs"})
    settings = tropism.PPO(network=network)
    agent = tropism.train(JobShop, settings, steps=steps, seed=seed, progress=False)
    print(f"{agent.steps:,} steps in {time.monotonic() - began:.0f} s")
    compare(agent.policy())


if __name__ == "__main__":
    main(*sys.argv[1:])
