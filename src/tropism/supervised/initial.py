"""The untrained network of `fit`, and the check that training it fits in memory."""

import functools

import jax
from jaxtyping import PRNGKeyArray

from tropism.core import randomness
from tropism.core.memory import MemoryNeed, activation_bytes, bytes_of, require_fits
from tropism.nn.backbone import Backbone
from tropism.nn.layers import Dense
from tropism.nn.network import Network, last_layer
from tropism.nn.normalization import Normalizer
from tropism.spaces.space import Space
from tropism.supervised.predictor import Predictor

_COPIES = 4
"""The weights, their gradient, the best weights so far, and at least one optimiser statistic."""


@functools.partial(jax.jit, static_argnames=("space", "width"))
def init_predictor(network: Network, space: Space, width: int, key: PRNGKeyArray) -> Predictor:
    backbone_key, output_key = randomness.split(key)
    backbone = Backbone(network, space, backbone_key)
    output = last_layer(network, Dense(backbone.size, width, gain=0.0, key=key), output_key)
    return Predictor(Normalizer.initial(space, enabled=True), backbone, output)


def predictor_shapes(network: Network, space: Space, width: int) -> Predictor:
    """Return the predictor with shapes instead of arrays."""
    key = jax.random.key(0, impl="threefry2x32")
    return init_predictor.eval_shape(network, space, width, key)


def require_memory(shapes: Predictor, batch_steps: int) -> None:
    settings = "network.hidden, network.recurrent_size or network.depth"
    network = MemoryNeed(_COPIES * bytes_of(shapes), "the network", settings)
    batch_bytes = 2 * batch_steps * activation_bytes(shapes.parameters)
    needs = [network, MemoryNeed(batch_bytes, "a batch", "batch_size")]
    require_fits(needs, jax.numpy.zeros(()).device)
