import contextlib
import functools

import gymnasium
import numpy as np
import pytest

from tests.support import MODES, assert_same_rollout, run_script

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "env_id", ["Acrobot-v1", "Taxi-v4", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"]
)
def test_equal_to_gymnasium(backend, env_id, mode):
    env_fns = [functools.partial(gymnasium.make, env_id, max_episode_steps=11)] * 3
    with contextlib.closing(gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=mode)) as theirs:
        assert assert_same_rollout(backend(env_fns, autoreset_mode=mode), theirs, 25) > 0


@pytest.mark.parametrize("mode", MODES)
def test_infos_with_arrays_and_episodes_that_end_apart(backend, mode):
    env_fns = [functools.partial(gymnasium.make, "Humanoid-v5")] * 4
    with contextlib.closing(gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=mode)) as theirs:
        assert assert_same_rollout(backend(env_fns, autoreset_mode=mode), theirs, 60) > 0


def test_minigrids_mission(backend):
    env_fns = [functools.partial(gymnasium.make, "minigrid:MiniGrid-Fetch-5x5-N2-v0")] * 3
    assert_same_rollout(backend(env_fns), gymnasium.vector.SyncVectorEnv(env_fns), 30)


def test_frozen_lakes_probabilities_are_not_truncated(backend):
    envs = backend([functools.partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=2)] * 2)
    envs.reset(seed=0)
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step([0, 0])
    assert envs.step([0, 0])[4]["prob"].tolist() == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize(
    ("preparation", "is_imported"),
    [("pass", True), ("os.environ['MUJOCO_GL'] = 'disable'", False), ("import os", False)],
)
def test_a_simulator_is_imported_before_the_fork_only_if_that_is_safe(
    tmp_path, preparation, is_imported
):
    body = f"""
        def build():
            {preparation}
            return gymnasium.make("Hopper-v5")

        vecenv.AsyncVectorEnv([build], context="fork").close()
        print("mujoco" in sys.modules)
    """
    assert run_script(tmp_path, body).stdout == f"{is_imported}\n"
