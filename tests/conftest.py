import os

import hypothesis
import jax
import pytest

from tests.support import Spy

os.environ["TROPISM_CACHE"] = "off"
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_trajectories():
    jax.effects_barrier()
    Spy.seen = []


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    """Most tests compile tiny programs and hardly run them, so only the scores are optimised."""
    lazy = request.path.name != "test_scores.py"
    jax.config.update("jax_disable_most_optimizations", lazy)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(lazy)  # For the processes that they start.
    yield
    jax.clear_caches()  # A process can map only so many compiled programs.
