"""Random nested spaces for property tests."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
full_shapes = shapes.filter(len)


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f8", "u1", "i1", "i2", "i4", "i8", "?"])))
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        bounds = [(10, 20), (0.1, 0.1), (0.1, 0.3), (-np.inf, np.inf), (2, np.inf), (-np.inf, -2)]
        bounds.append((-largest, largest))
    elif dtype.kind == "b":
        bounds = [(0, 1)]
    else:
        bounds = [(0, 5), (3, 3), (np.iinfo(dtype).min, np.iinfo(dtype).max - 1)]
    shape = draw(shapes)
    chosen = [draw(st.sampled_from(bounds)) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(ends, dtype).reshape(shape) for ends in zip(*chosen, strict=True))
    return spaces.Box(low, high, dtype=dtype.type)


@st.composite
def multi_discretes(draw):
    counts = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 5, draw(full_shapes))
    return spaces.MultiDiscrete(counts, start=counts * draw(st.integers(-2, 2)))


leaves = st.one_of(
    boxes(),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    multi_discretes(),
    full_shapes.map(spaces.MultiBinary),
)
nested_spaces = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("zaxb"), inner, min_size=1, max_size=3).map(
            lambda parts: spaces.Dict(list(parts.items()))
        ),
    ),
    max_leaves=5,
)
