"""What an agent needs of a device's memory."""

from typing import Any

import numpy as np

from tropism.algorithms import Algorithm
from tropism.core.memory import Need, activation_bytes, bytes_of, require_room
from tropism.data.buffers import split_buffers
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.space import Problem


def require_memory(
    shapes: Any, algorithm: Algorithm, problem: Problem, runs: int, device: Any
) -> None:
    """Refuse settings that cannot fit. `shapes` describes the algorithm's state.

    The estimate is a floor, since it counts the activations of only one layer. The state and a
    rollout count twice, for their copies while they are updated or saved.
    """
    buffers, rest = split_buffers(shapes)
    row = zero_trajectory(problem, (1, 1), 0, np)
    rollout = algorithm.rollout_length(problem.envs) * problem.envs
    needs = [
        Need(2 * bytes_of(buffers), "the stored experience", algorithm.buffer_setting),
        Need(2 * bytes_of(rest), "the networks", "network.hidden or network.recurrent_size"),
    ]
    step = 2 * bytes_of(row)
    if algorithm.uses_replay:
        slots, steps = algorithm.batch_slots()
        batch = slots * bytes_of((row.observation, row.mask, row.action))
        batch += steps * activation_bytes(rest)
        needs.append(Need(batch, "a batch from the replay", "batch_size"))
    else:  # The whole rollout passes through a network.
        step += activation_bytes(rest)
    needs.append(Need(rollout * step, "a rollout", "envs, rollout_steps or update_every"))
    require_room(needs, device, runs)
