"""The base class of leaves, which check, store and convert one array of a space."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import gymnasium
import jax.numpy as jnp
import numpy as np
from jax import Array

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.teams import NOT_PETTINGZOO
from tropism.utils.errors import TropismError

LARGEST = np.float32(1e18)
"""The largest magnitude accepted in a value. Variances of such numbers still fit a float32."""


def all_true(flags: HostArray) -> bool:
    """Return `flags.all()`, at a third of its cost on the small arrays of the per-step path."""
    return np.count_nonzero(flags) == flags.size


def as_numeric(name: str, value: Any, xp: ModuleType = np) -> AnyArray:
    """Convert `value` to a numeric array of the module `xp`, copying only if necessary."""
    try:
        array = xp.asarray(value)
        objects = array.dtype.kind == "O" and value is not None
        if objects and not any(isinstance(x, str | bytes) for x in array.flat):
            array = np.array(array.tolist(), float)  # None among them becomes NaN.
        if array.dtype.kind in "biuf":
            return array
    except (OverflowError, TypeError, ValueError):
        pass
    message = f"{name} must be a number or an array of them, got {reprlib.repr(value)}."
    by_agent = isinstance(value, Mapping) and name in ("observation", "reward", "terminated")
    raise TropismError(f"{message} {NOT_PETTINGZOO}" if by_agent else message)


class Axis(NamedTuple):
    """An axis of an action's options: first `extra` fixed ones, then the items of `target`."""

    target: str | None
    extra: int
    size: int


class Leaf:
    """One array of an observation or an action.

    A value has two forms: the user's, and the stored one, which has the dtype `storage` and the
    shape `stored_shape`. A new kind of space needs a subclass in `space.LEAF_TYPES`, and a class
    in `nn/leaf_networks.py`. It avoids `abc.ABC`, whose `isinstance` is too slow for every step.
    """

    storage: np.dtype[Any]
    requirement: str
    """The description of a valid value, for error messages."""
    mask_size = 0
    continuous = False
    """Whether an action holds real numbers for this leaf, and not the indices of options."""
    single_choice = False
    """Whether the leaf is a single choice among `mask_size` options, whose mask has a fast path."""
    image_axis: int | None = None
    """For an image, the axis of its height. The width follows, and other axes are channels."""
    holds_codes = False
    """Whether the values are labels, although the space declares numbers."""
    packable = False
    """Whether observed leaves of this class, `storage` and `missing` can be `merged` into one."""
    missing: float | None = None
    """The declared code for "no reading", if any. NaN and infinity then mean the same."""
    in_set = False
    """Whether `Network.sets` makes the first axis one of items."""
    tables: tuple[Any, ...] = ()
    """For a value whose size varies, all the `Table`s that store it."""
    own_tables: tuple[Any, ...] = ()
    """Those of them that hold the value's own items, and neither edges nor parts of items."""
    axes: tuple[Axis, ...] = ()
    """For an action's leaf that refers to items or is a pair, the axes of its options."""

    @classmethod
    def create(cls, name: str, space: Any, missing: float | None, observed: bool) -> "Leaf":
        """Make the leaf for a space. A kind that cannot be missing ignores `missing`."""
        return cls(name, space)

    @staticmethod
    def count(space: Any) -> int:
        """Return the number of network inputs that the space needs, without allocating them."""
        return math.prod(space.shape or ())

    def __init__(self, name: str, space: gymnasium.Space[Any]) -> None:
        self.name = name
        self.space = space
        self.shape: tuple[int, ...] = tuple(int(n) for n in space.shape or ())
        self.stored_shape = self.shape
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype)

    def read(self, value: Any) -> HostArray:
        """Validate a user's value, and return its stored form, not yet cast to `storage`."""
        array = self.to_array(value, np)
        if not all_true(self.accepts(array)):
            raise TropismError(self.bad_value_message(reprlib.repr(array.tolist())))
        return self.stored(array)

    def read_tables(self, values: Sequence[Any], checks: list[Array] | None) -> list[AnyArray]:
        """Validate values whose size varies, and return the rows of each of their `tables`."""
        raise NotImplementedError

    @property
    def stored_names(self) -> list[str]:
        """The names of the arrays that store an observed value."""
        return [table.name for table in self.tables] or [self.name]

    @property
    def targets(self) -> list[str]:
        """The names of the sets to whose items an action's leaf refers."""
        return [axis.target for axis in self.axes if axis.target]

    def set_image(self, is_image: bool | None) -> None:
        """Say whether the leaf is an image. None decides by its space."""
        if is_image:
            raise TropismError(f"images names {self.name}, which is {self.space}, and not a Box.")

    def for_set(self, space: gymnasium.Space[Any]) -> Self:
        """Return the leaf for a field that has one such value for each item of a set."""
        missing: Any = () if self.missing is None else (self.missing,)
        leaf = type(self)(self.name, space, *missing)
        leaf.in_set, leaf.packable, leaf.image_axis = True, False, None
        return leaf

    def trace(self, value: Any) -> tuple[Array, Array]:
        """Return the stored form and whether it is valid, for compiled code, which cannot raise."""
        array = self.to_array(value, jnp)
        return self.stored(array).astype(self.storage), jnp.all(self.accepts(array))

    def bad_value_message(self, value: str) -> str:
        """Return the error message for a value that `accepts` rejects."""
        return (
            f"{self.name} must be {self.requirement}, got {value}. "
            "Correct the value in the environment, or the space that it declares."
        )

    def to_array(self, value: Any, xp: ModuleType) -> AnyArray:
        """Convert a user's value to a numeric array of the leaf's shape."""
        if value is None and self.missing is not None:
            value = np.full(self.shape, np.nan)
        array = as_numeric(self.name, value, xp)
        if array.shape == self.shape:
            return array
        if array.shape == () and self.size == 1:
            return array.reshape(self.shape)
        raise TropismError(
            f"{self.name} has shape {array.shape}, but its space has shape {self.shape}. "
            "Return that shape, or correct the space."
        )

    def copy_value(self, value: Any) -> Any:
        """Copy a valid value as a member of the space. One with missing elements stays a float."""
        if self.missing is not None and self.is_missing(floats := np.array(value, float)).any():
            return np.resize(floats, self.shape)[()]
        return np.array(value, self.dtype).reshape(self.shape)[()]

    def stored(self, array: AnyArray) -> AnyArray:
        """Convert accepted values with any batch axes to the stored form, except for the dtype."""
        return array

    def from_stored(self, array: HostArray) -> HostArray:
        """Convert stored values with any batch axes to the user's form. This inverts `stored`."""
        return array.astype(self.dtype)

    def as_floats(self, stored: HostArray) -> HostArray:
        """Convert stored values to float64 in the user's units, with NaN where one is missing."""
        return stored.astype(float)

    def is_missing(self, array: AnyArray) -> AnyArray:
        """Flag each element of a user's value that marks a missing reading."""
        coarsest = np.float16 if array.dtype == np.float16 else np.float32
        with np.errstate(over="ignore"):  # Compare coarsely, as the code may have been rounded.
            rounded = array.astype(coarsest)
            return (rounded == coarsest(self.missing)) | ~array_module(array).isfinite(rounded)

    def accepts(self, array: AnyArray) -> AnyArray:
        """Flag each element of a user's value that is valid."""
        raise NotImplementedError

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        """Convert this leaf's `[..., *shape]` part of an action to the user's units, as floats."""
        raise NotImplementedError

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        """Convert this leaf's `[batch, size]` actions to newly allocated members of its space."""
        return self.unbatch(self.to_user(actions.reshape(-1, *self.shape), scaled))

    def unbatch(self, values: HostArray) -> list[Any]:
        """Split a batch in the user's units into new arrays of the space's dtype."""
        values = values.astype(self.dtype)
        return [values[i, ...] for i in range(len(values))]

    def from_user(self, value: Any, scaled: bool) -> HostArray:
        """Validate one action from the user and convert it. This is the inverse of `to_user`."""
        return self.read(value)

    def to_json(self) -> dict[str, Any]:
        """Describe the space. The entry `type` is the name of its Gymnasium class."""
        raise NotImplementedError

    @staticmethod
    def space_from_json(data: Mapping[str, Any]) -> gymnasium.Space[Any]:
        raise NotImplementedError

    def signature(self) -> Any:
        """Return the properties that must match for a policy to work with another leaf."""
        return self.to_json()

    def describe(self) -> str:
        """Describe the values in a few words, for `check` and `inspect`."""
        raise NotImplementedError

    def random_values(self, rng: np.random.Generator, count: int, scaling: Any) -> HostArray:
        """Draw plausible observations in the user's form, near the mean of `scaling` if given."""
        raise NotImplementedError

    def option_values(self) -> list[Sequence[int]]:
        """Return the user's value of each option, for each element."""
        return [()] * self.size

    def option_counts(self, bins: int | None = None) -> HostArray:
        """Return each element's number of options. A continuous element has `bins`."""
        return np.full(self.size, bins or 0)

    def read_mask(self, label: str, mask: Any, xp: ModuleType) -> AnyArray:
        """Check the shape of a user's mask, and return it as `mask_size` flags."""
        remedy = "Leave that part out, or give None for it."
        raise TropismError(f"{label} cannot apply to a {type(self.space).__name__}. {remedy}")

    def dead_ends(self, mask: AnyArray) -> AnyArray | None:
        """Flag each element that has no legal option, or return None if that cannot happen."""
        return None

    def is_legal(self, action: HostArray, mask: HostArray) -> bool:
        return True

    def random_action(self, mask: HostArray, rng: np.random.Generator) -> HostArray:
        """Draw this leaf's part of a legal, scaled action vector."""
        raise NotImplementedError

    def tolerance(self, action: HostArray, share: float) -> Any:
        """Return the absolute error allowed in an action, given as a share of its range."""
        return 0

    def merged(self, members: Sequence[Self]) -> "Leaf":
        """Return one leaf with the elements of all the members, which include this one."""
        raise NotImplementedError


def array_module(array: AnyArray) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def format_numbers(array: Any) -> str:
    """Format an array as one number if all are equal, in full if short, or else as its range."""
    flat = np.ravel(array)
    if flat.min() == flat.max():
        return f"{flat[0]:.6g}"
    if flat.size > 12:
        return f"[{flat.min():.6g} ... {flat.max():.6g}]"
    return f"[{', '.join(f'{value:.6g}' for value in flat)}]"


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
