import hypothesis
import jax
import pytest

from tests.support import Spy

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_trajectories():
    jax.effects_barrier()
    Spy.seen = []


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """A process can map only so many of them."""
    yield
    jax.clear_caches()
