"""Functions of a `[2, 6, 6]` array that together use every primitive that an export translates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tropism.nn.layers import ACTIVATIONS

RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(6, 6)).astype("f")


def filled(kind, *arguments, **keywords):
    """An Equinox layer with NumPy weights, which takes no compiling to make."""
    shapes = eqx.filter_eval_shape(lambda: kind(*arguments, **keywords, key=jax.random.key(0)))
    return jax.tree.map(
        lambda x: RNG.normal(0, 0.3, x.shape).astype("f") if hasattr(x, "shape") else x, shapes
    )


@jax.custom_vjp
def own_gradient(x):
    return 2 * x


own_gradient.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))


def arithmetic(x):
    unary = "abs arcsinh arctan cbrt ceil cos cosh exp2 expm1 floor isfinite round sign sinh tan"
    whole = (5 * x).astype(int)
    return [
        *(activation(3 * x) for activation in ACTIVATIONS.values()),
        *(getattr(jnp, name)(x / 2) for name in unary.split()),
        *(jax.nn.gelu(x, approximate=False), jnp.arctan2(x, x[::-1]), lax.round(3 * x)),
        *(x**3, x**-2, abs(x) ** x, x % 0.7, whole // 3, whole % 3, whole & 6, ~whole),
        *(lax.clamp(-0.5, x, 1.0), (x > 0) ^ (x[0] < 1), jnp.where(x > 0, x < 1, x != x[0])),
        *(own_gradient(x), jax.checkpoint(jnp.sin)(x), jnp.ones(2), x + 0, 1 * x / 1),
    ]


def reductions(x):
    return [
        *(x.sum(), x.prod(0), x.max((0, 2)), x.min(1), x.std(-1), jnp.linalg.norm(x)),
        *((x > 0).all(1), (x > 1).any(), x.argmax(1), x.argmin(), (x > 0).argmax(2)),
        *(x.cumsum(1), lax.cumsum(x, 2, reverse=True), jax.nn.softmax(x), jax.nn.logsumexp(x)),
        *(jnp.sort(x, 1), jnp.argsort(x), *lax.top_k(x, 2)),
    ]


def moves(x):
    best = x[0, 0].argmax()
    return [
        *(x.T, x[::-1, 1:4:2], x[:, None, 2], jnp.tile(x, 2), jnp.roll(x, 2, 1), *x),
        *(jnp.stack([x[0], WEIGHT], 1), jnp.concatenate([x[0], WEIGHT]), *jnp.split(x, [0, 2], 1)),
        *(jnp.pad(x, 1), lax.pad(x, x[0, 0, 0], [(1, 0, 1), (-1, 2, 0), (0, 0, 2)])),
        *(
            x.at[1, 2:4].set(x[0, :2]),
            x[:, np.array([4, 0, 4])],
            x[:, best],
            jnp.take(WEIGHT, best),
        ),
        *(
            x.at[:, best + 3].get(mode="fill", fill_value=7),
            lax.dynamic_slice_in_dim(x, best, 3, 1),
        ),
        *(jnp.take_along_axis(x, x.argmax(1)[:, None], 1), jnp.broadcast_to(x[0, 0], (3, 6))),
        lax.reshape(x, (12, 6), (2, 0, 1)),
    ]


def products():
    attention = filled(eqx.nn.MultiheadAttention, 2, 6)
    return lambda x: [
        *(x @ WEIGHT, WEIGHT @ x[0], WEIGHT @ x[0, 0], x @ x, jnp.einsum("aij,bkj->kab", x, x)),
        *(jnp.einsum("aij,jk,ij->ka", x, WEIGHT, WEIGHT), attention(x[0], x[1], x[1])),
    ]


def images():
    layers = [
        filled(eqx.nn.Conv2d, 2, 4, 3, stride=2, padding=1),
        filled(eqx.nn.Conv2d, 2, 4, 2, dilation=2, groups=2),
        filled(eqx.nn.ConvTranspose2d, 2, 3, 3, stride=2),
        jax.vmap(filled(eqx.nn.Conv1d, 6, 2, 3)),
        eqx.nn.MaxPool2d(3, 2, padding=1),
        eqx.nn.AvgPool2d(2),
        eqx.nn.GroupNorm(1, channelwise_affine=False),
    ]
    return lambda x: [layer(x) for layer in layers]


def control():
    cell = filled(eqx.nn.GRUCell, 6, 3)

    def step(carry, row):
        return cell(row, carry), carry.sum()

    return lambda x: [
        lax.scan(step, jnp.zeros(3), x[0]),
        lax.scan(step, x[1, 0, :3], x[0], reverse=True),
        lax.fori_loop(0, 3, lambda i, y: y * 0.5 + x[0, i], x[1, 0]),
        lax.switch(x[0, 0, :3].argmax(), [jnp.sin, jnp.cos, jnp.abs], x),
        lax.cond(True, jnp.sin, jnp.cos, x),
    ]


FUNCTIONS = {
    "arithmetic": arithmetic,
    "reductions": reductions,
    "moves": moves,
    "products": products(),
    "images": images(),
    "control": control(),
}
