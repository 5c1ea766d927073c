"""What runs on a real Ray or Spark. Only `isolated` may start these."""

import ipaddress
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

import tropism
from tests.support import SMALL, Faulty, Tangle, assert_same_arrays, assert_same_runs, resume, train
from tropism.cluster import ray_engine, spark_engine
from tropism.cluster.factory import open_pool
from tropism.envs.compiled.base import AsGymnasium

TINY = tropism.PPO(
    network=SMALL.replace(recurrent="gru", recurrent_size=4), rollout_steps=128, epochs=1
)
PLAIN = tropism.A2C(network=SMALL)


def tangle():
    return AsGymnasium(Tangle())


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, timeout=30)[1]
    left = [x.cmdline()[:3] for x in alive if x.status() != psutil.STATUS_ZOMBIE]
    assert not left, left


def a_local_ray_is_private_and_gives_the_same_run():
    started, listening = [], []

    def look(row):
        started[:] = psutil.Process().children(recursive=True)
        listening.extend(x.laddr.ip for x in psutil.net_connections() if x.status == "LISTEN")
        for process in started:
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            assert process.environ().get("RAY_USAGE_STATS_ENABLED", "0") == "0"

    options = {"envs": 3, "workers": 2, "eval_episodes": 1}
    train(tangle, TINY, 700, cluster="ray", out="ray", callback=look, **options)
    assert listening
    for address in map(ipaddress.ip_address, listening):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, address
    assert_all_end(started)
    train(tangle, TINY, 700, out="here", **options)
    assert_same_runs(Path("ray"), Path("here"))


def a_killed_learner_leaves_no_ray():
    script = (
        "import tropism; from tests.cluster.scenarios import PLAIN\n"
        "tropism.train('CartPole-v1', PLAIN, steps=10**8, workers=2, cluster='ray', out='run',\n"
        "    eval_episodes=0, checkpoint_seconds=0, callback=lambda row: print('row', flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as learner:
        assert b"row\n" in learner.stdout
        started = psutil.Process(learner.pid).children(recursive=True)
        assert sum("TropismWorker" in " ".join(x.cmdline()) for x in started) == 2
        agents = [x for x in started if x.cmdline()[0].endswith("Agent")]
        learner.kill()
    for agent in agents:  # These helpers of Ray's take a minute or so to give up.
        agent.kill()
    assert_all_end(started)
    steps = tropism.load("run").steps + 100
    assert resume("run", steps=steps, cluster="processes").steps >= steps


def two_nodes_of_which_one_is_removed():
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
    try:
        second, rows = cluster.add_node(num_cpus=1), []

        def remove(row):
            rows.append(row)
            if len(rows) == 1:
                cluster.remove_node(second, allow_graceful=False)

        options = {"envs": 4, "workers": 2, "callback": remove}
        with pytest.warns(tropism.TropismWarning, match="was lost"):
            agent = train(tangle, TINY, 4096, cluster=cluster.address, **options)
        assert (agent.steps, agent.updates) == (4096, 8)
        # Until Ray has noticed the loss, it may put the replacement on the same node.
        assert sum(row["restarts"] for row in rows) in (1, 2)
        assert not ray.is_initialized()

        ray.init(cluster.address)
        whole_trainings("ray")
        assert ray.is_initialized()
        with pytest.raises(tropism.TropismError, match="connected already"):
            train(tangle, TINY, 1, workers=1, cluster="127.0.0.1:1")
    finally:
        ray.shutdown()
        cluster.shutdown()


def whole_trainings(cluster):
    options = {"steps": 128, "cluster": cluster, "progress": False, "eval_episodes": 1}
    agents = tropism.train_many("CartPole-v1", PLAIN, seeds=2, out="many", **options)
    assert_same_arrays(agents[1], train("CartPole-v1", PLAIN, 128, seed=1))
    assert_same_arrays(agents[0], tropism.load("many/seed-0"))
    assert resume("many/seed-1", steps=256).steps == 256
    with pytest.raises(RuntimeError, match="the solver broke"):
        tropism.train_many(Faulty("raise", None, 3), PLAIN, seeds=1, out="broken", **options)
    assert tropism.load("broken/seed-0").steps == 3
    space = {"learning_rate": (1e-4, 1e-2)}
    found = tropism.tune("CartPole-v1", PLAIN, space=space, trials=2, test_seeds=1, **options)
    assert len(found.trials) == 2
    assert found.winner.scores[0] > 0


def spark():
    whole_trainings("local[2]")
    parent = os.getpid()

    def make():
        return tangle() if os.getpid() == parent else os._exit(3)

    with pytest.raises(tropism.TropismError, match="lost 3 times: Spark reports"):
        tropism.train_many(make, PLAIN, steps=1, seeds=1, cluster="spark", progress=False)


def results(cluster, jobs, size=None, device=None):
    """The pool's size, and what the jobs return. These train nothing, so they start quickly."""
    with open_pool(cluster, size, device) as pool:
        for job in jobs:
            pool.submit(None, job)
        return pool.size, [pool.next()[1].result() for _ in jobs]


def a_pool_fits_the_free_resources_of_ray():
    import ray

    def variables(home):
        names = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE"
        return [os.environ.get(name) for name in names]

    with ray_engine._loopback_only():
        ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
    try:
        assert results("ray", [variables] * 5, size=5) == (2, [[None, "false"]] * 5)
        assert results("ray", [variables] * 3, device="gpu") == (1, [["0", "false"]] * 3)
        with mock.patch.object(
            ray_engine, "_free_capacity", return_value=3
        ):  # Another took the rest.
            assert results("ray", [variables] * 3, device="gpu") == (3, [["0", "false"]] * 3)

        ray.get(ray.util.placement_group([{"CPU": 2}]).ready())
        while ray.available_resources().get("CPU"):
            time.sleep(0.1)
        with mock.patch.object(ray_engine, "_RELEASE_SECONDS", 0):
            with pytest.raises(tropism.TropismError, match="2 CPUs, and none is free"):
                results("ray", [variables])
            with pytest.raises(tropism.TropismError, match="2 CPUs, and none is free"):
                train(tangle, TINY, 1, workers=1, cluster="ray")
    finally:
        ray.shutdown()


def a_spark_cluster_of_the_users_own():
    """Unlike a local Spark, it limits the size of a task, and tries a failed one four times."""
    from pyspark import SparkConf, SparkContext

    assert results("local[1]", [lambda home: 1]) == (1, [1])
    assert SparkContext._active_spark_context is None
    assert not SparkConf().contains("spark.driver.bindAddress")

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_SCALA_VERSION="2.13")
    limits = {"spark.rpc.message.maxSize": "1", "spark.driver.maxResultSize": "1m"}
    settings = SparkConf().setAll([*limits.items(), ("spark.ui.enabled", "false")])
    large, tries = os.urandom(3 * 2**20), Path("tries").absolute()

    def crash(home):
        with tries.open("a") as file:
            file.write("x")
        os._exit(3)

    with SparkContext("local-cluster[1,1,1024]", conf=settings) as context:
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(results, "spark", [lambda home: len(large)]).result()
        assert found[1] == [len(large)]
        with pytest.raises(tropism.TropismError, match="lost 3 times"):
            results("spark", [crash])
        assert tries.read_text() == "xxx"
        with pytest.raises(tropism.TropismError, match="too large to come back"):
            results("spark", [lambda home: large])

        with (
            ThreadPoolExecutor(1) as thread,
            mock.patch.object(spark_engine, "PLACEMENT_SECONDS", 1),
        ):
            busy = context.parallelize([0], 1).map(lambda x: tries.unlink() or time.sleep(8))
            own = thread.submit(busy.collect)
            while tries.exists():
                time.sleep(0.1)
            with pytest.raises(tropism.TropismError, match="has not run a task"):
                results("spark", [crash])
            assert own.result() == [None]
