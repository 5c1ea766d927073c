"""An algorithm's state, with its counters and devices."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np

from tropism.agent import footprint, update
from tropism.algorithms import Algorithm
from tropism.algorithms.common.rewards import RewardTransform, outlier_warnings
from tropism.core import devices, schedules
from tropism.core.jit_arguments import Flattened, SubtreeSelector
from tropism.core.pytrees import find_nodes, is_key
from tropism.data.trajectory import Trajectory
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.nn import field_warnings
from tropism.nn.normalization import Normalizer
from tropism.policy.actor import Actor
from tropism.policy.policy import Policy
from tropism.spaces import capacity
from tropism.spaces.problem import Problem
from tropism.utils import runtime
from tropism.utils.errors import Diverged, TropismError, warn
from tropism.utils.signals import uninterrupted

T = TypeVar("T")

_MAX_SKIPPED_UPDATES = 5
"""Training ends after this many consecutive updates that are not finite."""

_FIRST_OUTLIER_CHECK = 4096
"""The statistics are checked for outliers after this many steps, and whenever the steps double."""

_MIN_GPU_WEIGHTS = 50_000
"""With environments on the host, a smaller policy without images stays on the CPU."""


@dataclasses.dataclass
class Learner:
    """Holds an algorithm's state, and updates it from the trajectories of any driver."""

    requested: Algorithm
    """The settings as given. `algorithm` has them resolved for the problem."""
    problem: Problem
    seed: int
    steps: int = 0
    rollouts: int = 0
    updates: int = 0
    budget: int | None = None
    """The total steps that schedules without a length were bound to, if there were any."""
    planned_after: int = 0
    """The step at which the default schedules begin: 0, or where `explore` was turned on."""
    planned_steps: int | None = None
    """The length of the default schedules, if `train` has set one."""
    masked: set[str] = dataclasses.field(default_factory=set)
    """The action leaves that have had a mask, and so require one from then on."""

    def __post_init__(self) -> None:
        self._skipped = 0
        self._warned: set[str] = set()
        self._next_outlier_check = self.steps + _FIRST_OUTLIER_CHECK
        self._last_normalizer: Normalizer | None = None
        runtime.use_cache()
        self.devices = devices.host_devices()
        self._device_name: devices.DeviceName = None
        self._buffers, self._rest = update.split_state(None)
        self._actor: Flattened | None = None
        self._select_rewards = SubtreeSelector(functools.partial(find_nodes, RewardTransform))
        self._compiling: list[Future[Any]] = []
        self.reseed(self.seed)
        self._resolve()

    def _resolve(self) -> None:
        self.problem = self.requested.read(self.problem)
        shared = self.requested.resolve_shared(self.problem, self.planned_after, self.planned_steps)
        self.algorithm = shared.resolve(self.problem)
        if self.budget is not None:
            self.algorithm = schedules.bind(self.algorithm, self.budget)
        self.schedule_table = schedules.ScheduleTable.of(self.algorithm)
        self._select_actor = SubtreeSelector(self.algorithm.policy)

    def replace_settings(self, settings: Algorithm) -> None:
        """Replace the settings by others that use the same state."""
        self.requested = settings
        self._resolve()

    @property
    def current_settings(self) -> Algorithm:
        """The settings with each schedule at its present value."""
        return self.schedule_table.at(self.steps)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self._key = np.random.SeedSequence(seed).generate_state(2)

    def require_memory(self, runs: int = 1) -> Any:
        """Return the state's shapes, or raise if the state does not fit in device memory."""
        shapes = update.initializer(self.schedule_table, self.problem, self.counters).shapes
        name = self._device_name
        device = jax.local_devices()[0] if name is None else devices.parse_devices(name)[0]
        footprint.check_fits(shapes, self.algorithm, self.problem, runs, device)
        return shapes

    def initial_state(self) -> Any:
        self.require_memory()
        return self.unchecked_initial_state()

    def unchecked_initial_state(self) -> Any:
        initialize = update.initializer(self.schedule_table, self.problem, self.counters)
        return initialize(self.schedule_table, self.counters)

    def bind_schedules(self, budget: int) -> None:
        """Fit the default schedules, and those without a length, to a run of `budget` more steps.

        A run that is extended by little gets a longer plan, so that it does not learn at the
        final learning rate alone. A run that is resumed keeps its plan, unless it is cut short.
        """
        if schedules.has_unbound(self.algorithm):
            self.budget = self.steps + budget
        taken = self.steps - self.planned_after
        if not taken + budget <= (self.planned_steps or 0) <= 1.5 * (taken + budget):
            self.planned_steps = taken + max(budget, taken // 2)
        self._resolve()

    def unbind_default_schedules(self) -> None:
        """Give the default schedules the form that suits a run of unknown length."""
        if self.planned_steps is not None:
            self.planned_steps = None
            self._resolve()

    def require_bound_schedules(self) -> None:
        if schedules.has_unbound(self.algorithm):
            raise TropismError(schedules.UNBOUND_MESSAGE)

    def regroup(self, envs: int) -> None:
        """Prepare for trajectories from this many environments."""
        if envs != self.problem.envs:
            problem = dataclasses.replace(self.problem, envs=envs)
            candidate = dataclasses.replace(self, problem=problem)
            candidate.set_device(self._device_name)
            candidate.require_memory()  # It raises before anything has changed.
            self.problem = problem
            self._resolve()
            self.state = self.algorithm.regroup(self.state, envs)

    def prepare_for_host(self, envs: int) -> None:
        self.regroup(envs)
        self.require_bound_schedules()
        self.move_to_devices(compiled=False)

    def set_device(self, device: devices.DeviceName) -> None:
        """Record the user's choice of device. None keeps the previous choice."""
        if device is not None:
            devices.parse_devices(device)
            self._device_name = device

    def move_to_devices(self, *, compiled: bool) -> None:
        """Move the state to the devices that suit this kind of environment."""
        weights = sum(x.size for x in jax.tree.leaves(self.flattened_actor.tree().parameters))
        images = any(leaf.image_axis is not None for leaf in self.problem.observations.all_leaves)
        small = not (compiled or images or weights >= _MIN_GPU_WEIGHTS)
        envs = self.problem.envs if compiled else 1
        chosen = devices.choose(self._device_name, small=small, envs=envs)
        if chosen != self.devices:
            self.devices, self.state = chosen, self.state

    @property
    def state(self) -> Any:
        return update.join_state(self._buffers, self._rest)

    @state.setter
    def state(self, state: Any) -> None:
        self.set_split_state(*update.split_state(state))

    def set_split_state(self, buffers: Flattened, rest: Flattened) -> None:
        sharding = devices.replicated_sharding(self.devices)
        # Copied, because the buffers are donated to each update.
        self._buffers, self._rest = jax.device_put((buffers, rest), sharding, may_alias=False)
        self._actor = None

    def set_host_state(self, buffers: Flattened, rest: Flattened) -> None:
        """Take a split state of NumPy arrays as it is, for reading. Setting `state` costs more."""
        self._buffers, self._rest, self._actor = buffers, rest, None

    @property
    def flattened_actor(self) -> Flattened:
        """The flattened actor, which is the same object until the state changes."""
        if self._actor is None:
            self._actor = self._select_actor(self._rest)
        return self._actor

    @property
    def actor(self) -> Actor:
        """The actor, with its arrays on the host."""
        on_host = jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), self.flattened_actor)
        return on_host.tree()

    def policy(self, seed: int | None = None, member: int = 0) -> Policy:
        """Return a frozen copy of the policy, which samples if it has a seed."""
        return Policy(self.actor.deployed(member), self.masked, seed)

    def require_spaces(self, observation_space: Any, action_space: Any) -> None:
        self.problem.require_spaces(observation_space, action_space)

    def run(self, program: Callable[..., tuple[Flattened, Flattened, T]], *arguments: Any) -> T:
        """Replace the state by `program(buffers, rest, *arguments)`, and return its third result.

        The buffers are donated, so call this and `record_updates` in an `uninterrupted` block.
        """
        self._buffers, self._rest, result = program(self._buffers, self._rest, *arguments)
        self._actor = None
        return result

    @property
    def envs(self) -> int:
        return self.problem.envs

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return self.algorithm.rollout_length(self.problem.envs), self.problem.envs

    @property
    def mergeable_rollouts(self) -> int:
        return self.algorithm.mergeable_rollouts(self.problem.envs)

    @property
    def reads_next_mask(self) -> bool:
        return self.algorithm.reads_next_mask

    @property
    def relabelled_copies(self) -> int:
        return self.algorithm.relabelled_copies

    @property
    def counters(self) -> update.Counters:
        rollouts = np.uint32(self.rollouts % 2**32)
        return update.Counters(
            self._key, rollouts, np.float32(self.steps), np.float32(self.updates)
        )

    def env_seed(self, restarts: int = 0) -> int:
        """Return a hashed seed, so nearby seeds and successive `train` calls share no stream."""
        key = (self.steps, restarts) if restarts else (self.steps,)
        entropy = np.random.SeedSequence(self.seed, spawn_key=key)
        return int(entropy.generate_state(1)[0] >> 2)

    def make_room(self, observations: T) -> T:
        """Enlarge the stored experience for these observations, and pad them to its capacities."""
        if not (tables := self.problem.observations.tables):
            return observations
        stored = capacity.largest(tables, self._buffers.tree())
        needed = capacity.largest(tables, (self._buffers.tree(), observations))
        if stored and needed != stored:
            footprint.check_growth(self._buffers.tree(), needed, self.algorithm, self.devices[0])
            self._buffers = Flattened.of(capacity.resize(self._buffers.tree(), needed))
        return capacity.resize(observations, needed)

    def compile_ahead(self, batch: Trajectory, accumulator: MetricsAccumulator) -> None:
        """Compile in another thread the program that `learn` will need for a batch like this.

        XLA cannot be interrupted, so the process waits for that thread before it exits.
        """
        began = time.perf_counter()
        arguments = self.schedule_table, self.make_room(batch), self.counters, None
        with contextlib.suppress(Exception), uninterrupted():  # `learn` raises the error again.
            lowered = update.try_update_in_place.lower(self._buffers, self._rest, *arguments)
            pool = ThreadPoolExecutor(1)
            self._compiling.append(pool.submit(lowered.compile))
            pool.shutdown(wait=False)
        accumulator.times["update"] += time.perf_counter() - began

    def learn(
        self, batch: Trajectory, accumulator: MetricsAccumulator, gradient_steps: int | None = None
    ) -> None:
        """Update from a trajectory of one rollout or of merged ones, whose steps are counted."""
        began, previous = time.perf_counter(), self._rest
        while self._compiling:
            wait([self._compiling.pop()])
        arguments = self.schedule_table, self.make_room(batch), self.counters, gradient_steps
        metrics = self.run(update.try_update_in_place, *arguments)
        sums = metrics.structure.unflatten(np.asarray(metrics.vector).tolist())
        if not sums["applied"]:
            self._rest = previous
        # If the update of merged rollouts fails, that counts as one failure.
        merged = update.count_rollouts(batch, self.rollout_shape[0], self.mergeable_rollouts)
        self.rollouts += int(merged) - 1
        self.record_updates(1, sums, accumulator)
        accumulator.times["update"] += time.perf_counter() - began

    def record_updates(
        self, rollouts: int, sums: dict[str, float], accumulator: MetricsAccumulator
    ) -> None:
        """Count rollouts and updates from their summed metrics. Warn or raise if not finite."""
        applied, updates = int(sums.pop("applied")), int(sums.pop("updates"))
        self.rollouts += rollouts
        self.updates += updates
        accumulator.updates += updates
        accumulator.metrics.update(sums)
        skipped_before = self._skipped
        self._skipped = 0 if applied else skipped_before + rollouts
        advice = "The agent keeps its last good weights. Lower learning_rate."
        if self._skipped >= _MAX_SKIPPED_UPDATES:
            raise Diverged(
                f"At step {self.steps}, {self._skipped} updates in a row were not finite. {advice}"
            )
        if applied < rollouts and not skipped_before:
            warn(f"An update was not finite, so it was skipped. {advice}", stacklevel=2)
        if self.steps >= self._next_outlier_check and self._rest.leaves:
            self._next_outlier_check = 2 * self.steps
            self.warn_of_outliers()

    @property
    def rewards(self) -> RewardTransform | None:
        """The statistics of the rewards, if the algorithm has a critic that uses them."""
        transforms = self._select_rewards(self._rest).tree()
        return transforms[0] if transforms and self.algorithm.scale_rewards else None

    @property
    def reward_range(self) -> tuple[float, float] | None:
        """The lowest and the highest reward so far, without any bonus, if they are kept."""
        if (novelty := self.flattened_actor.tree().novelty) is not None:
            moments = novelty.rewards
        elif (transform := self.rewards) is not None:
            moments = transform.statistics.ordinary
        else:
            return None
        return float(moments.lowest[0]), float(moments.highest[0])

    def warn_of_outliers(self) -> None:
        """Warn of outlying observations and rewards, once for each field."""
        normalizer, previous = self.flattened_actor.tree().normalizer, self._last_normalizer
        messages, self._last_normalizer = field_warnings.outlier_warnings(normalizer), normalizer
        if (rewards := self.rewards) is not None:
            messages |= outlier_warnings(rewards)
            stats = jax.device_get(rewards).statistics
            if previous is not None and stats.steps > 4 * self.problem.envs * stats.longest:
                messages |= field_warnings.drift_warnings(normalizer, previous)
        for name in sorted(messages.keys() - self._warned):
            self._warned.add(name)
            warn(messages[name], stacklevel=2)
