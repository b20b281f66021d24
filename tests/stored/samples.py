"""The runs behind the files from release 0.3.0 on. The tests repeat them, so they must not change.

`python -m tests.stored.samples` writes the files that are missing, in today's format.
"""

import functools
import pickle

import gymnasium
import numpy as np
from gymnasium.wrappers import vector

import vecenv
from tests.checkpoint.surrounded_envs import WAYS
from tests.stored import shared_samples
from tests.support import STORED, play
from tests.toy_envs import Skirmish, uneven_counters
from vecenv._checkpoint.encoding import VERSION
from vecenv.wrappers import ActionLimit, EpisodeLimit


def _sync(env_id, count, **keywords):
    return vecenv.SyncVectorEnv([functools.partial(gymnasium.make, env_id, **keywords)] * count)


def mujoco():
    return _sync("Hopper-v5", 1)


def atari():
    return _sync("ale_py:ALE/Pong-v5", 1)


def wrappers():
    envs = vector.RecordEpisodeStatistics(_sync("CartPole-v1", 3, max_episode_steps=6))
    return EpisodeLimit(ActionLimit(vector.NormalizeObservation(envs), 10_000), 1000)


def counters():
    return vecenv.SyncVectorEnv(uneven_counters(2, 3, 5))


def game():
    """After `played`, one agent is dead and two are alive."""
    return vecenv.MarkovVectorEnv(Skirmish((2, 11, 13)), black_death=True)


def played(envs):
    envs.reset(seed=0)
    play(envs, 9)
    return envs


def sb3():
    from stable_baselines3.common.env_util import make_vec_env

    from vecenv.compat.sb3 import DummyVecEnv, VecNormalize

    keywords = {"max_episode_steps": 7}
    return VecNormalize(
        make_vec_env("Pendulum-v1", 2, 0, env_kwargs=keywords, vec_env_cls=DummyVecEnv)
    )


def play_sb3(envs, steps):
    return [envs.step(np.full((2, 1), step % 3 - 1, np.float32)) for step in range(steps)]


def played_sb3(envs):
    envs.reset()
    play_sb3(envs, 9)
    return envs


def _policy(observations, memory, starts):
    age = np.where(starts, 0, memory["age"]) + 1
    return age, {"age": age}, {"value": age / 2, "tokens": [list(range(n)) for n in age]}


def episodes():
    memory = {"age": np.zeros(3, np.int64)}
    return vecenv.collect(
        counters(), _policy, episode_seeds=[4, 5, 6], memory=memory, extras=True, infos=True
    )


def roll(envs, memory):
    return vecenv.rollout(envs, _policy, 7, memory=memory, extras=True)


def first_rollout(envs):
    envs.reset(seed=0)
    return roll(envs, {"age": np.zeros(3, np.int64)})


def surroundings():
    """Envs that draw from a global generator, change their class and module, and share a table."""
    ways = ("SeedsNumPy", "Level", "Ids", "Global", "Seeded", "Tiles", "dict", "slices")
    env_fns = [env_fn for way in ways for env_fn in WAYS[way]()[:2]]
    return vecenv.AsyncVectorEnv(env_fns, num_workers=2, context="fork")


def state_of_surroundings():
    with surroundings() as envs:
        return vecenv.save_state(played(envs))


_STATES = {
    "mujoco": lambda: vecenv.save_state(played(mujoco())),
    "atari": lambda: vecenv.save_state(played(atari())),
    "wrappers": lambda: vecenv.save_state(played(wrappers())),
    "selection": lambda: vecenv.save_state(played(counters()).select([2, 0])),
    "game": lambda: vecenv.save_state(played(game())),
    "sb3": lambda: vecenv.save_state(played_sb3(sb3())),
    "surroundings": state_of_surroundings,
    "data": shared_samples.state_of_data,
    **{name: functools.partial(shared_samples.state_of, name) for name in shared_samples.RUNS},
}
_FILES = {
    **{f"state-{VERSION}-{name}.bin": make for name, make in _STATES.items()},
    "episodes-3.pickle": lambda: pickle.dumps(episodes(), 4),
    "rollout-2.pickle": lambda: pickle.dumps(first_rollout(counters()), 4),
}

if __name__ == "__main__":
    for name, make in _FILES.items():
        if not (STORED / name).exists():
            (STORED / name).write_bytes(make())
