"""PyBullet's default client is one world for the whole process."""

import contextlib
import json
import subprocess
import sys

import gymnasium
import numpy as np
import pybullet
import pytest
from gymnasium import spaces
from pybullet_utils.bullet_client import BulletClient

import vecenv
from tests import toy_envs
from tests.support import assert_same_rollout

pytestmark = pytest.mark.peers


class Ball(gymnasium.Env):
    """Is dropped from 10 m, plus its seed."""

    def __init__(self, client="default"):
        self.observation_space = spaces.Box(-1e6, 1e6, (1,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.client = client
        self.world = BulletClient(pybullet.DIRECT) if client == "own" else pybullet
        if client == "default" or (client == "once" and not pybullet.isConnected()):
            pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.client == "late" and not pybullet.isConnected():
            pybullet.connect(pybullet.DIRECT)
        self.world.resetSimulation()
        self.world.setGravity(0, 0, -10)
        shape = self.world.createCollisionShape(pybullet.GEOM_SPHERE)
        self.body = self.world.createMultiBody(1, shape, basePosition=(0, 0, 10 + (seed or 0)))
        return self._height(), {}

    def step(self, action):
        self.world.stepSimulation()
        return self._height(), 0.0, False, False, {}

    def _height(self):
        return np.array(self.world.getBasePositionAndOrientation(self.body)[0][2:])

    def close(self):
        if self.client == "own":
            self.world.disconnect()


gymnasium.register("Ball-v0", Ball)


@pytest.fixture(autouse=True)
def no_client_stays():
    yield
    for client in filter(pybullet.isConnected, range(64)):
        pybullet.disconnect(client)


def _assert_as_under_gymnasium(ours, client):
    env_fns = [lambda: Ball(client)] * 4
    with contextlib.closing(gymnasium.vector.AsyncVectorEnv(env_fns)) as theirs:
        assert_same_rollout(ours, theirs, 12, seed=0)
    assert ours.step(np.zeros(4, int))[0].round().ravel().tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize("client", ["default", "once", "late"])
def test_envs_that_share_the_default_client_are_refused(backend, client):
    env_fns = [lambda: Ball(client)] * 4
    if not backend.is_packed:
        return _assert_as_under_gymnasium(backend(env_fns), client)
    with pytest.raises(ValueError, match=r"PyBullet.*AsyncVectorEnv"):
        envs = backend(env_fns)
        envs.reset(seed=0)
        envs.step(np.zeros(4, int))


def test_restarts_do_not_hide_the_refusal():
    with (
        pytest.raises(ValueError, match=r"PyBullet.*AsyncVectorEnv"),
        vecenv.AsyncVectorEnv([Ball] * 4, num_workers=2, on_failure="restart") as envs,
    ):
        envs.reset(seed=0)
        envs.step(np.zeros(4, int))


def test_envs_with_clients_of_their_own_work(backend):
    _assert_as_under_gymnasium(backend([lambda: Ball("own")] * 4), "own")


def test_a_body_of_many_links_is_no_obstacle():
    class Snake(Ball):
        def reset(self, **keywords):
            result = super().reset(**keywords)
            links = 140
            self.world.createMultiBody(
                linkMasses=[1] * links,
                linkCollisionShapeIndices=[-1] * links,
                linkVisualShapeIndices=[-1] * links,
                linkPositions=[(0, 0, 1)] * links,
                linkOrientations=[(0, 0, 0, 1)] * links,
                linkInertialFramePositions=[(0, 0, 0)] * links,
                linkInertialFrameOrientations=[(0, 0, 0, 1)] * links,
                linkParentIndices=list(range(links)),
                linkJointTypes=[pybullet.JOINT_REVOLUTE] * links,
                linkJointAxis=[(0, 0, 1)] * links,
            )
            return result

    with vecenv.SyncVectorEnv([lambda: Snake("own")] * 2) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 0])[0].round().tolist() == [[10], [11]]


@pytest.mark.posix
def test_the_programs_own_world_is_not_put_down_to_other_envs(backend):
    ball = Ball()
    ball.reset()
    envs = backend(toy_envs.counters(4))
    ball.reset(seed=5)
    envs.reset(seed=0)
    assert envs.step([1] * 4)[1].tolist() == [1] * 4


@pytest.mark.posix
def test_a_world_that_came_with_the_fork_does_not_hide_the_refusal():
    Ball().reset(seed=50)
    with (
        vecenv.AsyncVectorEnv([lambda: Ball("once")] * 2, num_workers=1, context="fork") as envs,
        pytest.raises(ValueError, match=r"PyBullet.*AsyncVectorEnv"),
    ):
        envs.reset(seed=0)


def test_one_env_may_use_the_default_client_beside_others():
    with vecenv.SyncVectorEnv([Ball, lambda: Ball("own")]) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 0])[0].round().tolist() == [[10], [11]]


@pytest.mark.parametrize("client", ["default", "own"])
def test_auto_chooses_a_class_that_gives_the_right_heights(client):
    with vecenv.make_vec("Ball-v0", 4, "auto", client=client) as envs:
        _assert_as_under_gymnasium(envs, client)


def test_bench_recommends_a_process_for_each():
    arguments = ["bench", f"{__name__}:Ball-v0", "-n", "4", "-d", "0.05", "--json"]
    result = subprocess.run(
        [sys.executable, "-m", "vecenv", *arguments], capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["fastest"].endswith("AsyncVectorEnv")
