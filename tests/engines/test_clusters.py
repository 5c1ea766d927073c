import pytest

from tests.engines.isolated import isolated

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize(
    "scenario",
    [
        "a_local_ray_is_private_and_gives_the_same_run",
        "a_killed_learner_leaves_no_ray",
        "two_nodes_of_which_one_is_removed",
    ],
)
def test_ray(scenario, tmp_path):
    pytest.importorskip("ray")
    isolated(scenario, tmp_path)


def test_spark(tmp_path):
    pytest.importorskip("pyspark")
    isolated("spark", tmp_path)
