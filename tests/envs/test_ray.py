"""What is particular to Ray. The tests that every backend shares run on it too."""

import collections
import multiprocessing
import subprocess
import sys

import numpy as np
import psutil
import pytest

import vecenv
from tests import toy_envs
from tests.support import run_script, wait_until, within
from tests.toy_envs import counters, one_faulty
from vecenv.compat import tianshou
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.ray


@pytest.fixture
def ray():
    import ray

    return ray


def _nodes(envs, ray):
    return envs.call("run", lambda: ray.get_runtime_context().get_node_id())


def test_shards_spread_over_the_nodes(ray):
    with vecenv.RayVectorEnv(counters(8)) as envs:
        assert envs.num_workers == len(set(envs.call("pid"))) == 4
        assert sorted(collections.Counter(_nodes(envs, ray)).values()) == [4, 4]
    assert ray.is_initialized()


def test_results_are_writable():
    with vecenv.RayVectorEnv(counters(2, length=1), autoreset_mode="SameStep") as envs:
        *arrays, infos = envs.step(np.array([1, 2]))
        arrays += [infos["final_obs"][0], infos["final_info"]["t"], *envs.get_attr("state")]
    assert all(array.flags.writeable for array in arrays)


def test_actor_options(ray):
    options = {"num_cpus": 2, "runtime_env": {"env_vars": {"LEVEL": "7"}}}
    with vecenv.RayVectorEnv(counters(3), actor_options=options) as envs:
        assert envs.num_workers == 2
        assert envs.call("run", lambda: __import__("os").environ["LEVEL"]) == ("7",) * 3
    with pytest.raises(ValueError, match="max_task_retries"):
        vecenv.RayVectorEnv(counters(1), actor_options={"max_task_retries": 3})


def test_a_request_that_cannot_be_placed():
    with (
        within(15),
        pytest.raises(multiprocessing.TimeoutError, match=r"num_gpus.*startup_timeout"),
    ):
        vecenv.RayVectorEnv(counters(2), actor_options={"num_gpus": 1}, startup_timeout=2)


@pytest.mark.parametrize("how", ["by Ray", "by a signal"])
def test_a_killed_actor(ray, how):
    envs = vecenv.RayVectorEnv(one_faulty(toy_envs.kill), 2)
    envs.reset()
    if how == "by Ray":
        ray.kill(envs._pool.backend.workers[1].actor)
    with within(2), pytest.raises(vecenv.WorkerDiedError) as caught:
        while True:
            envs.step([1, 1, 1 if how == "by Ray" else 9])
    assert caught.value.env_ids == (2,)
    with within(2):
        envs.close()


def test_close_ends_an_env_that_hangs():
    envs = vecenv.RayVectorEnv(one_faulty(toy_envs.hang, "close"), 2)
    with within(3):
        envs.close(timeout=1)


def test_a_removed_nodes_envs_restart_on_the_other(ray, ray_cluster):
    doomed = ray_cluster.second
    with vecenv.RayVectorEnv(counters(4, length=99), 4, on_failure="restart") as envs:
        envs.reset(seed=0)
        lost = np.array(_nodes(envs, ray)) == doomed.node_id
        assert lost.sum() == 2
        envs.set_attr("delay", 3)
        envs.step_async([1, 1, 1, 1])
        ray_cluster.cluster.remove_node(doomed, allow_graceful=False)
        observations, _, _, truncated, infos = envs.step_wait()
        assert truncated.tolist() == infos["restarted"].tolist() == lost.tolist()
        assert observations[:, 2].tolist() == (~lost).tolist()
        assert doomed.node_id not in _nodes(envs, ray)
        envs.set_attr("delay", 0)
        assert not envs.step([1, 1, 1, 1])[3].any()
    # Ray lists the node as alive for some seconds more, and the next test would put actors on it.
    assert wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, 120)
    ray_cluster.second = ray_cluster.add_node()


@pytest.mark.parametrize("victim", range(2))
def test_a_rebuilt_actor_leaves_no_node_idle(ray, victim):
    with vecenv.RayVectorEnv(counters(2), 2, on_failure="restart") as envs:
        envs.reset()
        nodes, pids = _nodes(envs, ray), envs.call("pid")
        ray.kill(envs._pool.backend.workers[victim].actor)
        assert wait_until(lambda: envs.call("pid") != pids, 30)
        assert _nodes(envs, ray) == nodes and len(set(nodes)) == 2


def test_actors_of_an_earlier_connection_are_dead(tmp_path, ray_cluster):
    body = f"""
        import ray
        ray.init(address={ray_cluster.cluster.address!r})
        all_envs = [vecenv.RayVectorEnv(counters(1), on_failure=on) for on in ("raise", "restart")]
        untouched = vecenv.RayVectorEnv(counters(1))
        ray.shutdown()
        ray.init(address={ray_cluster.cluster.address!r})
        for envs in all_envs:
            try:
                envs.step([1])
            except vecenv.WorkerDiedError as error:
                print(error.env_ids)
            envs.close()
        untouched.close()
    """
    result = run_script(tmp_path, body)
    assert (result.returncode, result.stdout.splitlines()[-2:]) == (0, ["(0,)"] * 2), result.stderr


def test_tianshous_front():
    assert_venvs_equal(tianshou.RayVectorEnv(counters(3)), tianshou.DummyVectorEnv(counters(3)), 20)
    envs = tianshou.RayVectorEnv(one_faulty(toy_envs.nap), wait_num=2)
    envs.reset()
    assert {info["env_id"] for info in envs.step([9, 9, 9])[4]} == {0, 1}
    envs.close()


@pytest.mark.parametrize("has_address", [True, False])
def test_connecting(tmp_path, ray_cluster, monkeypatch, has_address):
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if has_address:
        monkeypatch.setenv("RAY_ADDRESS", ray_cluster.cluster.address)
    body = """
        import ray
        envs = vecenv.RayVectorEnv(counters(2))
        nodes = sum(node["Alive"] for node in ray.nodes())
        print(envs.call("add", 1), nodes, os.environ.get("RAY_USAGE_STATS_ENABLED"))
    """
    result = run_script(tmp_path, body)
    assert result.stdout.splitlines()[-1] == ("(1, 2) 2 None" if has_address else "(1, 2) 1 0"), (
        result.stderr
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr


def test_actors_fit_a_placement_group_of_cpus_alone(ray):
    group = ray.util.placement_group([{"CPU": 1}])
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    options = {"num_cpus": 1, "scheduling_strategy": strategy}
    try:
        with vecenv.RayVectorEnv(counters(2), 1, actor_options=options, startup_timeout=20) as envs:
            assert envs.call("add", 1) == (1, 2)
    finally:
        ray.util.remove_placement_group(group)


def test_actors_stay_in_the_placement_group_of_a_trial(ray):
    """A Tune trial is an actor that captures its children in its group."""
    group = ray.util.placement_group([{"CPU": 1}])
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, -1, True)

    @ray.remote(num_cpus=1, scheduling_strategy=strategy)
    def trial():
        with vecenv.RayVectorEnv(counters(3), startup_timeout=30) as envs:
            context = ray.get_runtime_context
            return envs.num_workers, envs.call("run", lambda: context().get_placement_group_id())

    try:
        assert ray.get(trial.remote()) == (1, (group.id.hex(),) * 3)
    finally:
        ray.util.remove_placement_group(group)


def test_tianshous_front_joins_the_cluster_that_a_bare_init_would(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    body = """
        import ray
        if {is_ours}:
            from vecenv.compat.tianshou import RayVectorEnv
        else:
            from tianshou.env import RayVectorEnv
        envs = RayVectorEnv(counters(1))
        print(ray.get_runtime_context().gcs_address)
    """
    ours, theirs = (run_script(tmp_path, body.format(is_ours=flag)) for flag in (True, False))
    assert ours.stdout.splitlines()[-1] == theirs.stdout.splitlines()[-1], ours.stderr


def test_no_env_is_rebuilt_on_a_node_that_hangs(ray, ray_cluster, monkeypatch, caplog):
    monkeypatch.setattr("vecenv._engine.workers.ray_nodes._SECONDS_TO_ANSWER", 5)
    node = ray_cluster.second
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    options = {"on_failure": "restart", "step_timeout": 2, "startup_timeout": 25, "max_restarts": 2}
    with vecenv.RayVectorEnv(counters(4, length=99), 4, **options) as envs:
        envs.reset(seed=0)
        lost = np.array(_nodes(envs, ray)) == node.node_id
        frozen = [raylet, *map(psutil.Process, np.array(envs.call("pid"))[lost].tolist())]
        try:
            for process in frozen:
                process.suspend()
            assert envs.step([1, 1, 1, 1])[3].tolist() == lost.tolist()
            assert node.node_id not in _nodes(envs, ray)
            assert "did not start the actor" not in caplog.text
        finally:
            for process in frozen:
                process.resume()


def test_a_step_through_the_ray_client_does_not_ask_who_we_are(tmp_path, ray_cluster):
    body = """
        import ray
        from ray.util.client.worker import Worker

        ray.init("ray://127.0.0.1:10001")
        envs = vecenv.RayVectorEnv(counters(2), 2)
        envs.reset()
        questions, ask = [], Worker.get_cluster_info

        def noting(*arguments, **keywords):
            questions.append(arguments)
            return ask(*arguments, **keywords)

        Worker.get_cluster_info = noting
        print(envs.step([1, 2])[1].tolist(), len(questions))
        ray.shutdown()
        ray.init("ray://127.0.0.1:10001")
        try:
            envs.step([1, 2])
        except vecenv.WorkerDiedError as error:
            print("shut down" in str(error))
        envs.close()
    """
    server = [sys.executable, "-m", "ray.util.client.server", "--host=127.0.0.1", "--port=10001"]
    with subprocess.Popen(
        [*server, "--mode=legacy", f"--address={ray_cluster.cluster.address}"]
    ) as process:
        try:
            result = run_script(tmp_path, body)
        finally:
            process.kill()
    assert result.stdout.splitlines()[-2:] == ["[1.0, 2.0] 0", "True"], result.stderr
