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
from job_shop_lib.dispatching import Dispatcher
from job_shop_lib.dispatching.rules import DispatchingRuleSolver, DispatchingRuleType

import tropism

SIZE, SHOWN, FAR = 6, 4, 20
NETWORK = tropism.Network(pointers={"action": "jobs"})


def random_instance(rng):
    routes = [rng.permutation(SIZE).tolist() for _ in range(SIZE)]
    return JobShopInstance.from_matrices(rng.integers(1, 11, (SIZE, SIZE)).tolist(), routes)


class JobShop(gym.Env):
    """Dispatches the next operation of one unfinished job. The return is minus the makespan.

    The legal jobs are Giffler and Thompson's conflict set, which keeps an optimal schedule within
    reach. A job shows its remaining work and its slack against a lower bound on the makespan. For
    its next four operations it shows the earliest start, the duration, the machine's slack, and how
    much later another job could be at that machine.
    """

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(-np.inf, np.inf, (5 + 4 * SHOWN,)), stack=True),
        ahead=spaces.Box(-np.inf, np.inf, (2,)),
    )
    action_space = spaces.Discrete(SIZE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shop = options["instance"] if options else random_instance(self.np_random)
        self.dispatcher, self.makespan = Dispatcher(self.shop), 0
        return self._observe()

    def _earliest_starts(self, first):
        """Return each remaining operation of a job with its start, if no other job were waiting."""
        plan, time = [], self.dispatcher.job_next_available_time[first.job_id]
        for operation in self.shop.jobs[first.job_id][first.position_in_job :]:
            time = max(time, self.dispatcher.machine_next_available_time[operation.machine_id])
            plan.append((time, operation))
            time += operation.duration
        return plan

    def _observe(self):
        self.ready = self.dispatcher.raw_ready_operations()
        if not self.ready:
            return None, {}
        plans, queues = [self._earliest_starts(x) for x in self.ready], {}
        for start, operation in itertools.chain(*plans):
            queues.setdefault(operation.machine_id, []).append((start, operation))
        machine_ends = {
            machine: min(start for start, _ in queue) + sum(x.duration for _, x in queue)
            for machine, queue in queues.items()
        }
        job_ends = [plan[-1][0] + plan[-1][1].duration for plan in plans]
        heads = [plan[0] for plan in plans]
        now, bound = min(start for start, _ in heads), max(*machine_ends.values(), *job_ends)
        soonest = min(start + x.duration for start, x in heads)
        contested = {x.machine_id for start, x in heads if start + x.duration == soonest}
        legal = [x.machine_id in contested and start < soonest for start, x in heads]
        rows = np.zeros((len(plans), 5 + 4 * SHOWN), np.float32)
        for row, plan, end, is_legal in zip(rows, plans, job_ends, legal, strict=True):
            values = [is_legal, bound - end, sum(x.duration for _, x in plan), len(plan), end - now]
            for start, x in plan[:SHOWN]:
                leads = [other - start for other, y in queues[x.machine_id] if y is not x]
                values += [start - now, x.duration, bound - machine_ends[x.machine_id]]
                values.append(min([FAR, *leads]))
            row[: len(values)] = values
        ahead = np.float32([self.makespan - now, bound - now])
        return {"jobs": rows, "ahead": ahead}, {"action_mask": np.array(legal)}

    def step(self, action):
        self.dispatcher.dispatch(self.ready[action], self.ready[action].machine_id)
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
    chance = tropism.random_policy(JobShop.observation_space, JobShop.action_space, network=NETWORK)
    solvers["random among the legal jobs"] = lambda instance: makespan(chance, instance)
    for rule in DispatchingRuleType:
        solvers[rule.value] = lambda x, rule=rule: DispatchingRuleSolver(rule)(x).makespan()
    print("| Dispatcher | 100 fresh instances | ft06, in all 720 orders |\n|---|---|---|")
    for name, solve in solvers.items():
        mean, on_ft06 = np.mean([*map(solve, fresh)]), [*map(solve, reordered)]
        print(f"| {name} | {mean:.2f} | {min(on_ft06)} to {max(on_ft06)} |")


def main(steps="1M", seed=0):
    began, settings = time.monotonic(), tropism.PPO(network=NETWORK)
    agent = tropism.train(JobShop, settings, steps=steps, seed=seed, progress=False)
    print(f"{agent.steps:,} steps in {time.monotonic() - began:.0f} s")
    compare(agent.policy())


if __name__ == "__main__":
    main(*sys.argv[1:])
