import pytest

from tests.cluster.isolated import isolated

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize(
    "scenario",
    [
        "a_local_ray_is_private_and_gives_the_same_run",
        "a_killed_learner_leaves_no_ray",
        "two_nodes_of_which_one_is_removed",
        "a_pool_fits_the_free_resources_of_ray",
    ],
)
def test_ray(scenario, tmp_path):
    pytest.importorskip("ray")
    isolated(scenario, tmp_path)


@pytest.mark.parametrize("scenario", ["spark", "a_spark_cluster_of_the_users_own"])
def test_spark(scenario, tmp_path):
    pytest.importorskip("pyspark")
    isolated(scenario, tmp_path)
