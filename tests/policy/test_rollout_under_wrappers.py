"""`rollout` under PPO's wrappers, against a `step` loop over Gymnasium's own classes."""

import functools
import itertools
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecenv
from tests.support import MODES, assert_identical
from tests.toy_envs import Skirmish, counters, one_faulty, throw

pytestmark = pytest.mark.filterwarnings("ignore:.*autoreset")

WRAPPERS = vector.NormalizeObservation, vector.NormalizeReward, vector.RecordEpisodeStatistics
PENDULUMS = [
    functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=n) for n in (3, 5, 8)
]


def _policy(observations):
    return np.clip(observations[:, :1], -2, 2).astype(np.float32)


def wrap(envs, order=WRAPPERS):
    layers = {}
    for wrapper in order:
        envs = layers[wrapper] = wrapper(envs)
    return envs, layers


def _without_time(infos):
    infos.get("episode", {}).pop("t", None)
    return infos


def _state(layers):
    names = """accumulated_reward episode_count episode_returns episode_lengths prev_dones
        return_queue length_queue update_running_mean obs_rms return_rms""".split()  # noqa: SIM905
    found = [getattr(layer, n) for layer in layers.values() for n in names if n in vars(layer)]
    return [
        vars(each) if hasattr(each, "mean") and hasattr(each, "count") else each for each in found
    ]


class Notes(gymnasium.vector.VectorWrapper):
    def __init__(self, envs, raw):
        super().__init__(envs)
        self.raw = raw

    def reset(self, **keywords):
        return self._note(super().reset(**keywords))

    def step(self, actions):
        return self._note(super().step(actions))

    def _note(self, result):
        self.raw.append(result[0].copy())
        return result


class Oracle:
    """Steps with frozen statistics, which then learn from what they were shown."""

    def __init__(self, order, mode):
        self.raw = []
        envs = gymnasium.vector.SyncVectorEnv(PENDULUMS, autoreset_mode=mode)
        self.envs, self.layers = wrap(Notes(envs, self.raw), order)
        self.normaliser = self.layers.get(vector.NormalizeObservation)

    def check(self, steps):
        seen, normaliser, start = self.raw[-1], self.normaliser, len(self.raw)
        if normaliser:
            learns, normaliser.update_running_mean = normaliser.update_running_mean, False
            seen = normaliser.observations(seen)
        for at, infos in enumerate(steps.infos):
            assert_identical((steps.observations[at], steps.actions[at]), (seen, _policy(seen)))
            seen, *outcome, expected = self.envs.step(_policy(seen))
            assert_identical(
                [steps.rewards[at], steps.terminated[at], steps.truncated[at]], outcome
            )
            assert_identical(_without_time(infos), _without_time(expected))
        assert_identical(steps.observations[-1], seen)
        if normaliser:
            normaliser.update_running_mean = learns
            for batch in self.raw[start:] if learns else ():
                normaliser.obs_rms.update(batch)


def _mix(build, order, mode):
    envs, layers = wrap(build(PENDULUMS, autoreset_mode=mode), order)
    oracle, actions = Oracle(order, mode), np.ones((3, 1), np.float32)
    assert_identical(envs.reset(seed=0), oracle.envs.reset(seed=0))
    for num_steps in (1, 9, 2, 12):
        oracle.check(vecenv.rollout(envs, _policy, num_steps))
        np.testing.assert_equal(_state(layers), _state(oracle.layers))
        if num_steps == 9:
            state = vecenv.save_state(envs)
            envs, layers = wrap(build(PENDULUMS, autoreset_mode=mode), order)
            vecenv.load_state(envs, state)
            continue
        ours, theirs = envs.step(actions), oracle.envs.step(actions)
        assert_identical(*((*each[:4], _without_time(each[4])) for each in (ours, theirs)))


@pytest.mark.parametrize("order", [*itertools.permutations(WRAPPERS), *zip(WRAPPERS)])
def test_in_any_order_and_mixed_with_steps_and_loads(order):
    _mix(vecenv.SyncVectorEnv, order, MODES[0])


def test_on_every_backend(backend):
    _mix(backend, WRAPPERS, MODES[0])


def test_under_same_step_autoreset(backend):
    _mix(backend, WRAPPERS[1:], MODES[1])  # Gymnasium's NormalizeObservation refuses this mode.


def test_statistics_that_the_user_has_frozen_stay_so():
    (envs, layers), oracle = wrap(vecenv.SyncVectorEnv(PENDULUMS)), Oracle(WRAPPERS, MODES[0])
    for each, own in [(envs, layers), (oracle.envs, oracle.layers)]:
        each.reset(seed=0)
        own[WRAPPERS[0]].update_running_mean = own[WRAPPERS[1]].update_running_mean = False
    oracle.check(vecenv.rollout(envs, _policy, 7))
    np.testing.assert_equal(_state(layers), _state(oracle.layers))


def test_a_rollout_that_fails_teaches_them_nothing(backend):
    envs, layers = wrap(backend(one_faulty(throw(KeyError))))
    envs.reset()
    before = repr(_state(layers))
    with pytest.raises(KeyError):
        vecenv.rollout(envs, lambda rows: [9] * len(rows), 3)
    assert repr(_state(layers)) == before and layers[WRAPPERS[0]].update_running_mean


def test_an_episodes_time_is_its_share_of_the_rollouts():
    envs = vector.RecordEpisodeStatistics(vecenv.SyncVectorEnv(PENDULUMS[1:2]))
    envs.reset(seed=0)
    vecenv.rollout(envs, lambda rows: time.sleep(0.01) or _policy(rows), 18)
    assert len(envs.time_queue) == 3 and min(envs.time_queue) >= 0.04


def test_other_wrappers_are_refused_by_name():
    class Mine(vector.NormalizeReward):
        pass

    for wrapper in (Mine, vector.DictInfoToList):
        envs = vector.RecordEpisodeStatistics(wrapper(vecenv.SyncVectorEnv(counters(1))))
        with pytest.raises(TypeError, match=f"wrapper {wrapper.__name__}"):
            vecenv.rollout(envs, _policy, 1)


def test_a_rollout_and_an_episode_print_as_one_line():
    envs = vecenv.SyncVectorEnv(counters(2))
    (episode,) = vecenv.collect(envs, lambda rows: [2] * len(rows), episode_seeds=[7])
    assert repr(episode) == "<Episode of env 0, seed 7: 3 steps, return 6, terminated>"
    envs.reset()
    steps = vecenv.rollout(envs, lambda _: [1, 1], 4)
    assert repr(steps) == "<Rollout of 4 steps of 2 envs, with 2 endings>"


@pytest.mark.peers
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("num_workers", [None, 1])
def test_a_dead_agents_steps_are_not_counted_in_its_episodes_length(mode, num_workers):
    def recorded(turns):
        game = functools.partial(vecenv.MarkovVectorEnv, Skirmish((2, 10)), True, mode)
        with vecenv.ConcatVectorEnv([game], 1) if num_workers else game() as bare:
            envs = vector.RecordEpisodeStatistics(bare)
            envs.reset(seed=0)
            for num_steps in turns:
                if num_steps == 1:
                    envs.step([0, 0])
                else:
                    vecenv.rollout(envs, lambda rows: [0] * len(rows), num_steps)
        return list(envs.length_queue), list(envs.return_queue)

    assert recorded([1] * 22)[0][:4] == [2, 10, 2, 10]
    assert recorded([22]) == recorded([3, 1, 1, 8, 1, 8]) == recorded([1] * 22)
