"""Every backend against Gymnasium's SyncVectorEnv, bit for bit."""

import contextlib
import functools

import gymnasium
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.strategies import any_spaces
from tests.support import MODES, assert_same_rollout
from tests.toy_envs import Sampler


@settings(max_examples=2 * settings().max_examples)
@given(any_spaces, any_spaces, st.sampled_from(MODES), st.integers(1, 5), st.data())
def test_any_spaces_workers_and_mode(observation_space, action_space, mode, num_envs, data):
    env_fns = [functools.partial(Sampler, observation_space, action_space)] * num_envs
    num_workers = data.draw(st.integers(0, num_envs))
    options = st.fixed_dictionaries(
        {
            "shared_memory": st.booleans(),
            "max_concurrency": st.sampled_from([None, None, 1]),
            "on_failure": st.sampled_from(["raise", "raise", "restart"]),
        }
    )
    if num_workers:
        ours = vecenv.AsyncVectorEnv(
            env_fns, autoreset_mode=mode, num_workers=num_workers, **data.draw(options)
        )
    else:
        ours = vecenv.SyncVectorEnv(env_fns, autoreset_mode=mode)
    with ours:
        assert_same_rollout(ours, gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=mode), 12)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "nested"])
def test_each_backend(backend, env_id, mode):
    nested = spaces.Dict({"image": spaces.Box(0, 255, (8, 8, 3), "uint8"), "name": spaces.Text(5)})
    env_fns = [
        (lambda: Sampler(nested, nested))
        if env_id == "nested"
        else lambda: gymnasium.make(env_id, max_episode_steps=9)
    ] * 3
    theirs = gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=mode)
    assert assert_same_rollout(backend(env_fns, autoreset_mode=mode), theirs, 30) > 0


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_each_start_method_with_lambdas(context, shared_memory):
    env_fns = [lambda: gymnasium.make("CartPole-v1")] * 3
    ours = vecenv.AsyncVectorEnv(env_fns, shared_memory, context=context, num_workers=2)
    with ours, contextlib.closing(gymnasium.vector.SyncVectorEnv(env_fns)) as theirs:
        assert assert_same_rollout(ours, theirs, 60) > 0
