import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly():
    """These tests compile many tiny programs, and spend little time running them."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
