"""Estimates the device memory that an agent needs."""

from typing import Any

import jax
import numpy as np

from tropism.algorithms import Algorithm
from tropism.core.memory import MemoryNeed, activation_bytes, bytes_of, require_fits
from tropism.data.buffers import split_buffers
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.capacity import Capacities, resize
from tropism.spaces.problem import Problem


def check_fits(shapes: Any, algorithm: Algorithm, problem: Problem, runs: int, device: Any) -> None:
    """Raise if the settings need more memory than the device has, given the state's `shapes`.

    The estimate is a lower bound, since it counts the activations of only one layer. The state and
    a rollout count twice, because they are copied while they are updated or saved.
    """
    buffers, rest = split_buffers(shapes)
    one_step = zero_trajectory(problem, (1, 1), 0, np)
    needs = [
        MemoryNeed(2 * bytes_of(buffers), "the stored experience", algorithm.buffer_setting),
        MemoryNeed(2 * bytes_of(rest), "the networks", "network.hidden or network.recurrent_size"),
    ]
    step_bytes = 2 * bytes_of(one_step)
    if algorithm.uses_replay:
        slots, steps = algorithm.batch_slots()
        batch_bytes = slots * bytes_of((one_step.observation, one_step.mask, one_step.action))
        batch_bytes += steps * activation_bytes(rest)
        needs.append(MemoryNeed(batch_bytes, "a batch from the replay", "batch_size"))
    else:  # The whole rollout passes through a network.
        step_bytes += activation_bytes(rest)
    rollout_bytes = algorithm.rollout_length(problem.envs) * problem.envs * step_bytes
    needs.append(MemoryNeed(rollout_bytes, "a rollout", "envs, rollout_steps or update_every"))
    require_fits(needs, device, runs)


def check_growth(buffers: Any, capacities: Capacities, algorithm: Algorithm, device: Any) -> None:
    """Raise if the stored experience would not fit with room for this many items in each set."""
    grown = resize(jax.eval_shape(lambda: buffers), capacities)
    sets = " and ".join(f"{count:,} items in {name}" for name, count in capacities.items())
    what = f"the stored experience, with room for {sets}"
    require_fits([MemoryNeed(2 * bytes_of(grown), what, algorithm.buffer_setting)], device)
