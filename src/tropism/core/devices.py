"""The choice of devices for training, and sharding across several of them."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array

from tropism.utils.errors import TropismError

T = TypeVar("T")
Devices = tuple[Any, ...]
Function = TypeVar("Function", bound=Callable[..., Any])
DeviceName = str | None

_AXIS = "envs"
_NAME = re.compile(r"(cpu|gpu|cuda|tpu)(?::(\d+(?:,\d+)*))?")
_MIN_ENVS = 1024
"""Several devices are chosen automatically only if each gets this many environments."""


def host_devices() -> Devices:
    """Return the first CPU device, as a tuple."""
    try:
        return (jax.local_devices(backend="cpu")[0],)
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return (jax.local_devices()[0],)


def parse_devices(device: str) -> Devices:
    """Return the devices that a name selects: `"gpu"` all GPUs, `"gpu:1"` or `"gpu:0,2"` some."""
    match = _NAME.fullmatch(re.sub(r"\s", "", str(device).lower()))
    if match is None:
        raise TropismError(f"device must be such as 'cpu', 'gpu' or 'gpu:0,1', got {device!r}.")
    try:
        local = jax.local_devices(backend=match[1])
        indices = sorted(set(map(int, match[2].split(",")))) if match[2] else range(len(local))
        return tuple(local[index] for index in indices)
    except (RuntimeError, IndexError):
        known = ", ".join(map(str, jax.local_devices()))
        message = f"JAX has no device {device!r}, only {known}."
        if match[1] != "cpu" and jax.default_backend() == "cpu":
            message += ' For an NVIDIA GPU, install the extra: pip install ".[cuda]".'
        raise TropismError(message) from None


def as_default(device: DeviceName) -> AbstractContextManager[Any]:
    """Return a context in which new arrays are placed on the first selected device."""
    return nullcontext() if device is None else jax.default_device(parse_devices(device)[0])


def split_device_name(device: DeviceName) -> list[DeviceName]:
    """Split a name that selects several devices into one name for each."""
    if device is None:
        return [None]
    kind = device.partition(":")[0]
    return [f"{kind}:{parse_devices(kind).index(one)}" for one in parse_devices(device)]


def choose(device: DeviceName, *, small: bool, envs: int, least_each: int = _MIN_ENVS) -> Devices:
    """Select the devices for a number of environments, or of vectorised runs."""
    if device is None and small:
        return host_devices()
    chosen = tuple(jax.local_devices()) if device is None else parse_devices(device)
    if ":" not in str(device):
        use_all = envs % len(chosen) == 0 and envs >= least_each * len(chosen)
        return chosen if use_all else chosen[:1]
    if envs % len(chosen):
        raise TropismError(
            f"device={device!r} needs a compiled environment, and a multiple of {len(chosen)} for "
            "envs, or in train_many for the runs. Change that, or name one device."
        )
    return chosen


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))


def replicated_sharding(devices: Devices) -> Sharding:
    """Return the sharding that puts a full copy on every device."""
    if len(devices) == 1:
        return jax.sharding.make_single_device_sharding(devices[0])
    return NamedSharding(_mesh(devices), PartitionSpec())


def batch_sharding(devices: Devices) -> Sharding:
    """Return the sharding that splits the first axis equally among the devices."""
    if len(devices) == 1:
        return replicated_sharding(devices)
    return NamedSharding(_mesh(devices), PartitionSpec(_AXIS))


def use_mesh(devices: Sequence[Any]) -> AbstractContextManager[Any]:
    """Return a context in which compiled programs are sharded over these devices."""
    return jax.set_mesh(_mesh(tuple(devices))) if len(devices) > 1 else nullcontext()


def shard_along(tree: T, axis: int | None) -> T:
    """Shard a pytree along an axis in compiled code, or replicate it if the axis is None."""
    if _AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)
    return jax.lax.with_sharding_constraint(tree, spec)


def in_float32(function: Function) -> Function:
    """Wrap a function to run with JAX's 64-bit mode off, since an agent's state is 32-bit."""
    return jax.enable_x64(False)(function)


@custom_vmap
def max_over_runs(x: Array) -> Array:
    """Return `x`, or under `vmap` its maximum over the vectorised runs.

    A condition that differed between runs would execute both branches and copy their operands.
    """
    return x


max_over_runs.def_vmap(lambda runs, batched, x: (x.max(0), False))
