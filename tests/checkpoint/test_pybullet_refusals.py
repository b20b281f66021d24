"""PyBullet's worlds are outside the env, so any client in its process refuses a save."""

import contextlib
import copy
import pickle

import pybullet
import pytest
from pybullet import DIRECT, connect
from pybullet_utils.bullet_client import BulletClient

import vecenv
from tests.checkpoint.checkpoint_envs import holding
from tests.support import assert_identical, assert_resumes
from tests.toy_envs import Counter

pytestmark = pytest.mark.peers


def _wrapped_client(env):
    return BulletClient(), id


def _client_that_no_attribute_shows(env):
    connect(DIRECT)
    return None, id


def _second_client(env):
    first, second = connect(DIRECT), connect(DIRECT)
    pybullet.disconnect(first)
    return second, id


@pytest.mark.parametrize("make", [_wrapped_client, _client_that_no_attribute_shows, _second_client])
def test_a_save_is_refused_however_the_env_reaches_it(backend, make):
    envs = backend(holding(make))
    envs.reset()
    with pytest.raises(ValueError, match=r"env 0 .*PyBullet client.*state_dict"):
        vecenv.save_state(envs)
    vecenv.load_state(envs, vecenv.save_state(envs, exact=False))
    assert envs.step([0])[3].all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_copy_that_would_share_the_world_is_refused(duplicate):
    envs = vecenv.SyncVectorEnv(holding(_client_that_no_attribute_shows))
    with pytest.raises(ValueError, match="share their PyBullet world"):
        duplicate(envs)


class SavesItself(Counter):
    def __init__(self):
        super().__init__()
        self.client = connect(DIRECT)

    def state_dict(self):
        return self.state.copy()

    def load_state_dict(self, state):
        self.state = state


def test_an_env_with_a_state_dict_is_exempt(backend):
    assert_resumes(backend([SavesItself] * 2), backend([SavesItself] * 2), moments=(2,))


def test_only_the_envs_own_process_is_asked():
    pybullet.disconnect(connect(DIRECT))
    with contextlib.closing(vecenv.AsyncVectorEnv([Counter])) as envs:
        assert_resumes(vecenv.SyncVectorEnv([Counter]), envs, moments=(2,))
        connect(DIRECT)
        state, expected = vecenv.save_state(envs), envs.step([1])
        vecenv.load_state(envs, state)
        assert_identical(envs.step([1]), expected)
