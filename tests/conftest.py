import atexit
import os
import shutil
import tempfile

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin when the cores are busy.

import hypothesis
import jax
import pytest

from tests.support import Spy

if "TROPISM_CACHE" not in os.environ:  # All processes of one run share their compiled programs.
    os.environ["TROPISM_CACHE"] = tempfile.mkdtemp(prefix="tropism-tests-")
    atexit.register(shutil.rmtree, os.environ["TROPISM_CACHE"], ignore_errors=True)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--default-xla", action="store_true", help="Compile with the XLA settings that users get."
    )


def pytest_configure(config):
    # The older code generator compiles in half the time. JAX 0.12 no longer has it. Unoptimised,
    # it can give NaN if xla_cpu_parallel_codegen_split_count is lowered as well.
    if not config.getoption("--default-xla") and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True)
def _forget_trajectories():
    jax.effects_barrier()
    Spy.seen = []


@pytest.fixture
def no_process_is_left():
    """An earlier test may have left multiprocessing's resource tracker, which never ends."""
    import psutil

    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    """Most tests compile tiny programs and hardly run them, so only the scores are optimised."""
    lazy = request.path.name != "test_scores.py" and not request.config.getoption("--default-xla")
    jax.config.update("jax_disable_most_optimizations", lazy)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(lazy)  # For the processes that they start.
    if jax.default_backend() != "cpu":  # Tests compare with the CPU, which rounds no factor.
        jax.config.update("jax_default_matmul_precision", "highest")
    yield
    jax.clear_caches()  # A process can map only so many compiled programs.
