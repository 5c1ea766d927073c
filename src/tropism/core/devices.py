"""Where the learning runs, and how it is shared out among several devices."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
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
_ENVS_EACH = 1024
"""Unless they are named, several devices are used only if each gets this many environments."""


def host() -> Devices:
    try:
        return (jax.local_devices(backend="cpu")[0],)
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return (jax.local_devices()[0],)


def named(device: str) -> Devices:
    """`"gpu"` is all GPUs, and `"gpu:1"` or `"gpu:0,2"` some of them."""
    match = _NAME.fullmatch(re.sub(r"\s", "", str(device).lower()))
    if match is None:
        raise TropismError(f"device must be such as 'cpu', 'gpu' or 'gpu:0,1', got {device!r}.")
    try:
        found = jax.local_devices(backend=match[1])
        places = sorted(set(map(int, match[2].split(",")))) if match[2] else range(len(found))
        return tuple(found[place] for place in places)
    except (RuntimeError, IndexError):
        known = ", ".join(map(str, jax.local_devices()))
        lacking = match[1] != "cpu" and jax.default_backend() == "cpu"
        remedy = ' For an NVIDIA GPU, install the extra: pip install ".[cuda]".' * lacking
        raise TropismError(f"JAX has no device {device!r}, only {known}.{remedy}") from None


def as_default(device: DeviceName) -> contextlib.AbstractContextManager[Any]:
    """In this block, nothing lands on a device that the user did not choose."""
    return contextlib.nullcontext() if device is None else jax.default_device(named(device)[0])


def singly(device: DeviceName) -> list[DeviceName]:
    """A name for each of the chosen devices."""
    if device is None:
        return [None]
    kind = device.partition(":")[0]
    return [f"{kind}:{named(kind).index(one)}" for one in named(device)]


def choose(device: DeviceName, *, small: bool, envs: int, least_each: int = _ENVS_EACH) -> Devices:
    """`envs` is how many environments, or runs, could be shared out."""
    if device is None and small:
        return host()
    found = tuple(jax.local_devices()) if device is None else named(device)
    if ":" not in str(device):
        return found if envs % len(found) == 0 and envs >= least_each * len(found) else found[:1]
    if envs % len(found):
        raise TropismError(
            f"device={device!r} needs a compiled environment, and a multiple of {len(found)} for "
            "envs, or in train_many for the runs. Change that, or name one device."
        )
    return found


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))


def on_each(devices: Devices) -> Sharding:
    """A whole copy on every device."""
    if len(devices) == 1:
        return jax.sharding.make_single_device_sharding(devices[0])
    return NamedSharding(_mesh(devices), PartitionSpec())


def shared_out(devices: Devices) -> Sharding:
    """An equal part of the first axis on every device."""
    if len(devices) == 1:
        return on_each(devices)
    return NamedSharding(_mesh(devices), PartitionSpec(_AXIS))


@contextlib.contextmanager
def across(devices: Sequence[Any]) -> Iterator[None]:
    """Programs that are called in this block heed `share_out`."""
    with jax.set_mesh(_mesh(tuple(devices))) if len(devices) > 1 else contextlib.nullcontext():
        yield


def share_out(tree: T, axis: int | None) -> T:
    """In compiled code: each device works on its part of this axis, or with None on the whole."""
    if _AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    parts = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)
    return jax.lax.with_sharding_constraint(tree, parts)


def in_float32(function: Function) -> Function:
    """The function with JAX's 64-bit mode off, since an agent's state is in 32 bits."""
    return jax.enable_x64(False)(function)


@custom_vmap
def max_over_runs(x: Array) -> Array:
    """`x`, or where runs are vectorised the largest of theirs.

    A branch or a loop that each run decided for itself would take both ways, and copy all it holds.
    """
    return x


max_over_runs.def_vmap(lambda runs, batched, x: (x.max(0), False))
