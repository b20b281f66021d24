"""`collect` with `episode_seeds`, against a plain loop over one env."""

import contextlib
import functools
import os

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter

_SEEDS = [9, 3, 3, *range(20, 28)]
_OPTIONS = [
    {"low": -0.01 * (at + 1), "high": 0.01} if at % 3 else None for at in range(len(_SEEDS))
]


class Reports(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=40))

    def reset(self, **arguments):
        observation, _ = super().reset(**arguments)
        return observation, {"first": float(observation[0])}

    def step(self, action):
        observation, *outcome, _ = super().step(action)
        return observation, *outcome, {"success": bool(outcome[2]), "at": observation[:2]}


def _policy(observations):
    return (observations[:, 2] > 0).astype(int)


def _plain_loop(seed, options, transform=lambda observation: observation):
    env = Reports()
    observation, info = env.reset(seed=seed, options=options)
    observations, actions, infos, flags = [transform(observation)], [], [info], [False]
    while not any(flags):
        actions.append(_policy(observations[-1][None])[0])
        observation, _, *flags, info = env.step(actions[-1])
        observations.append(transform(observation))
        infos.append(info)
    return np.array(observations), np.array(actions), flags, infos


def _assert_plain(episodes, seeds=_SEEDS, options=_OPTIONS, **transform):
    assert [episode.seed for episode in episodes] == seeds
    for episode, seed, own in zip(episodes, seeds, options, strict=True):
        observations, actions, flags, infos = _plain_loop(seed, own, **transform)
        assert_identical((episode.observations, episode.actions), (observations, actions))
        assert [episode.terminated, episode.truncated] == flags and not episode.restarted
        np.testing.assert_equal(episode.infos, infos)


def _collect(envs, **arguments):
    arguments = {"episode_seeds": _SEEDS, "options": _OPTIONS, "infos": True, **arguments}
    return vecenv.collect(envs, _policy, **arguments)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_episodes_are_those_of_a_plain_loop(backend, mode, num_envs):
    _assert_plain(_collect(backend([Reports] * num_envs, autoreset_mode=mode)))


@pytest.mark.parametrize("mode", MODES)
def test_more_envs_than_tasks_a_single_env_and_no_task(mode):
    envs = vecenv.SyncVectorEnv([Reports] * 16, autoreset_mode=mode)
    _assert_plain(_collect(envs))
    _assert_plain(_collect(Reports(), options=_OPTIONS[1]), options=[_OPTIONS[1]] * len(_SEEDS))
    assert _collect(envs, episode_seeds=[], options=None) == []


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", ["process", "thread", pytest.param("ray", marks=pytest.mark.ray)])
@pytest.mark.parametrize("num_envs", [3, 14])
def test_a_pool(mode, kind, num_envs):
    with vecenv.AsyncPool([Reports] * num_envs, 2, 3, autoreset_mode=mode, backend=kind) as pool:
        _assert_plain(_collect(pool))
        episodes = vecenv.collect(pool, _policy, n_episode=2 * num_envs, seed=0)
    lock_step = vecenv.SyncVectorEnv([Reports] * num_envs, autoreset_mode=mode)
    expected = vecenv.collect(lock_step, _policy, n_episode=2 * num_envs, seed=0)
    by_env = functools.partial(sorted, key=lambda episode: episode.env_id)
    assert_identical(*(vars(vecenv.join_episodes(by_env(each))) for each in (episodes, expected)))


def test_through_a_frozen_normalisation(backend):
    envs = gymnasium.wrappers.vector.NormalizeObservation(backend([Reports] * 3))
    vecenv.collect(envs, _policy, n_episode=3, seed=0)
    envs.update_running_mean = False
    episodes = _collect(gymnasium.wrappers.vector.DictInfoToList(envs))
    _assert_plain(episodes, transform=lambda row: envs.observations(row[None])[0])


@pytest.mark.parametrize("mode", MODES)
def test_an_env_takes_the_next_task_when_it_is_free(mode):
    class Lasts(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = seed or self.length
            return super().reset(seed=seed, options=options)

    envs = vecenv.SyncVectorEnv([Lasts] * 2, autoreset_mode=mode)
    envs.set_autoreset(options={"standing": True})
    episodes = vecenv.collect(envs, lambda rows: [0] * len(rows), episode_seeds=[30, 1, 2, 3, 4])
    assert [(len(e), e.env_id, e.infos) for e in episodes] == [
        (30, 0, None),
        *((length, 1, None) for length in (1, 2, 3, 4)),
    ]


class Crashes(Reports):
    """Once for each file in the folder, at the step that the file names; 0 is a seeded reset."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps = folder, -1

    def _tick(self):
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.folder / str(self.steps))
            toy_envs.kill()

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        if seed == 24:
            self._tick()
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.steps += 1
        self._tick()
        return super().step(action)


@pytest.mark.parametrize(
    ("mode", "is_pool"), [*((mode, False) for mode in MODES), *((m, True) for m in MODES[:2])]
)
def test_a_task_whose_env_was_lost_is_run_again(tmp_path, mode, is_pool):
    for step in (0, 1, 5, 20):
        toy_envs.touch(tmp_path / str(step))
    cls = functools.partial(vecenv.AsyncPool, batch_size=2) if is_pool else vecenv.AsyncVectorEnv
    env_fns = [functools.partial(Crashes, tmp_path)] * 4
    with cls(env_fns, num_workers=2, autoreset_mode=mode, on_failure="restart") as envs:
        _assert_plain(_collect(envs))
    assert not os.listdir(tmp_path)


def test_a_task_that_always_loses_its_env():
    env_fns = toy_envs.one_faulty(toy_envs.throw(KeyError), count=1, at=0)
    with (
        vecenv.ThreadVectorEnv(env_fns, on_failure="restart", max_restarts=None) as envs,
        pytest.raises(RuntimeError, match="seed 5 has lost its env"),
    ):
        vecenv.collect(envs, lambda _: [9], episode_seeds=[5])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"n_episode": 1}, "exactly one"),
        ({"seed": 1}, "`seed` only without"),
        ({"options": [None]}, "1 entries for 11 seeds"),
        ({"episode_seeds": [1, None], "options": None}, "integers"),
        ({"episode_seeds": None, "n_step": 5}, "only with"),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(ValueError, match=text):
        _collect(Reports(), **arguments)


def test_envs_that_cannot_take_a_task_each():
    with pytest.raises(ValueError, match="share a game or an inner vector env"):
        _collect(vecenv.ConcatVectorEnv([lambda: vecenv.SyncVectorEnv([Reports] * 2)]))
    with pytest.raises(TypeError, match="vecenv's own"):
        _collect(gymnasium.vector.SyncVectorEnv([Reports]))


class NeedsOptions(Counter):
    def reset(self, *, seed=None, options=None):
        self.length = options["length"]
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize(
    ("mode", "is_pool"), [*((mode, False) for mode in MODES), *((m, True) for m in MODES[:2])]
)
def test_no_reset_goes_without_options(mode, is_pool):
    pool = functools.partial(vecenv.AsyncPool, batch_size=2, backend="thread")
    lengths = [1, 9, 2, 3, 1]
    with (pool if is_pool else vecenv.SyncVectorEnv)(
        [NeedsOptions] * 3, autoreset_mode=mode
    ) as envs:
        options = [{"length": length} for length in lengths]
        policy = lambda rows: [0] * len(rows)  # noqa: E731
        episodes = vecenv.collect(envs, policy, episode_seeds=range(5), options=options)
    assert list(map(len, episodes)) == lengths


def test_a_collect_that_fails_leaves_no_task_behind():
    envs, actions = vecenv.SyncVectorEnv([lambda: Counter(length=1)]), iter([[0]])
    envs.set_autoreset(seed=7)
    with pytest.raises(RuntimeError, match="StopIteration"):
        vecenv.collect(envs, lambda _: next(actions), episode_seeds=[1, 99], options={"task": 1})
    envs.reset()
    envs.step([0])
    envs.step([0])
    assert (envs.np_random_seed, envs.get_attr("last_options")) == ((7,), (None,))


def test_an_envs_own_final_obs_is_not_taken_for_ours(backend):
    class Claims(Counter):
        def reset(self, **keywords):
            return super().reset(**keywords)[0], {"final_obs": np.full(4, -1.0), "final_info": 3}

    envs = backend([lambda: Claims(length=2), lambda: Claims(length=3)], autoreset_mode="SameStep")
    episodes = vecenv.collect(envs, lambda rows: [1] * len(rows), n_episode=2, infos=True)
    assert [(e.observations[-1][2], e.infos[-1]) for e in episodes] == [
        (2, {"t": 2}),
        (3, {"t": 3}),
    ]
