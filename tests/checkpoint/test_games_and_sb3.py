"""Checkpoints of PettingZoo games, and of the SB3 front under its wrappers."""

import contextlib
import functools

import numpy as np
import pytest
from mpe2 import simple_spread_v4
from stable_baselines3.common.env_util import make_vec_env

import vecenv
from tests.support import MODES, assert_identical, assert_resumes
from tests.toy_envs import Skirmish
from vecenv.compat import sb3, supersuit

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "game", [functools.partial(simple_spread_v4.parallel_env, max_cycles=6), Skirmish]
)
def test_games(mode, game):
    def markov():
        return vecenv.MarkovVectorEnv(game(), game is Skirmish, mode)

    assert_resumes(markov(), markov())
    with vecenv.ConcatVectorEnv([markov] * 2, 2) as joined:
        assert_resumes(vecenv.ConcatVectorEnv([markov] * 2), joined)


def _sb3_stack(cls, folder):
    envs = make_vec_env(
        "Pendulum-v1",
        3,
        0,
        monitor_dir=str(folder),
        env_kwargs={"max_episode_steps": 7},
        vec_env_cls=cls,
    )
    return sb3.VecNormalize(sb3.VecFrameStack(envs, 2))


def _sb3_games(num_cpus, folder):
    game = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=7))
    return sb3.VecMonitor(supersuit.concat_vec_envs_v1(game, 2, num_cpus, "stable_baselines3"))


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (_sb3_stack, (sb3.DummyVecEnv, functools.partial(sb3.SubprocVecEnv, start_method="fork"))),
        (_sb3_games, (0, 2)),
    ],
)
def test_the_sb3_front(tmp_path, build, kinds):
    def play_sb3(envs):
        for step in range(12):
            actions = np.full((envs.num_envs, *envs.action_space.shape), step % 2)
            *arrays, infos = envs.step(actions.astype(envs.action_space.dtype))
            for info in infos:
                info.get("episode", {}).pop("t", None)
            yield arrays, list(infos)

    with contextlib.ExitStack() as stack:
        source, target = (
            stack.enter_context(contextlib.closing(build(k, tmp_path))) for k in kinds
        )
        source.reset()
        list(play_sb3(source))
        source.seed(5)
        vecenv.load_state(target, vecenv.save_state(source))
        assert_identical(*([list(play_sb3(envs)), envs.reset()] for envs in (target, source)))
