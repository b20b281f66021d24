import copy
import itertools

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.toy_envs import Counter, counters, uneven_counters
from vecenv import ClosedEnvironmentError
from vecenv.wrappers import ActionLimit, EpisodeLimit, ObservationLimit

pytestmark = pytest.mark.everywhere


def _play_single(env):
    """Until it closes. Returns the calls made, and the last result."""
    calls, result = "r", env.reset()
    while not env.is_closed():
        is_over = len(result) == 5 and (result[2] or result[3])
        result = env.reset() if is_over else env.step(1)
        calls += "r" if is_over else "s"
    return calls, result


@pytest.mark.parametrize(
    ("wrapper", "limit", "calls", "flags"),
    [
        (EpisodeLimit, 2, "rsssrsss", (True, False)),
        (ActionLimit, 4, "rsssrs", (False, True)),
        (ActionLimit, 3, "rsss", (True, False)),
        (ObservationLimit, 3, "rss", (False, True)),
        (ObservationLimit, 5, "rsssr", ()),
    ],
)
def test_a_single_env(wrapper, limit, calls, flags):
    env = wrapper(Counter(), limit)
    assert isinstance(env, wrapper) and isinstance(env, gymnasium.Wrapper)
    made, last = _play_single(env)
    assert (made, last[2:4]) == (calls, flags)
    for call in (env.reset, env.render, lambda: env.step(0)):
        with pytest.raises(ClosedEnvironmentError, match=rf"{wrapper.__name__}\(max_\w+={limit}\)"):
            call()
    env.close()
    assert env.unwrapped.closes == 1


def test_abandoned_episodes_count():
    env = EpisodeLimit(Counter(length=2), 3)
    counts = []
    for call in "rsrssrr":
        env.reset() if call == "r" else env.step(0)
        counts.append(env.episode_count)
    assert counts == [0, 0, 1, 1, 2, 2, 3] and env.is_closed()


def test_a_masked_reset_counts_its_rows_alone():
    observations = ObservationLimit(
        vecenv.SyncVectorEnv(uneven_counters(1, 5, 5), autoreset_mode="Disabled"), 99
    )
    envs = EpisodeLimit(observations, 99)
    envs.reset()
    envs.step([0, 0, 0])
    envs.reset(options={"reset_mask": np.array([True, True, False])})
    assert (envs.episode_count, observations.observation_count) == (2, 8)


def test_an_episode_that_only_an_autoreset_began_is_not_abandoned():
    envs = EpisodeLimit(vecenv.SyncVectorEnv(uneven_counters(1, 5), autoreset_mode="SameStep"), 99)
    envs.reset()
    envs.step([0, 0])
    envs.reset()
    assert envs.episode_count == 2


def test_the_action_that_an_autoreset_ignores_is_free(backend):
    envs = ActionLimit(backend(uneven_counters(1, 9, 9)), 7)
    assert isinstance(envs, gymnasium.vector.VectorWrapper)
    envs.reset()
    counts = []
    while not envs.is_closed():
        _, _, terminated, truncated, _ = envs.step([1, 1, 1])
        counts.append(envs.action_count)
    assert counts == [3, 5, 8]
    assert (terminated.tolist(), truncated.tolist()) == ([1, 0, 0], [0, 1, 1])
    assert envs.closed


def test_a_forced_same_step_ending_has_a_final_observation():
    envs = ActionLimit(vecenv.SyncVectorEnv(uneven_counters(1, 9), autoreset_mode="SameStep"), 2)
    envs.reset()
    infos = envs.step([4, 5])[4]
    assert np.stack(infos["final_obs"]).tolist() == [[0, 0, 1, 4], [1, 0, 1, 5]]
    assert infos["_final_info"].all() and infos["final_info"]["t"].tolist() == [1, 1]


@pytest.mark.parametrize("limits", [(3, 99, 99), (99, 12, 99), (99, 99, 8)])
def test_the_three_stack_in_any_order(limits):
    outcomes = set()
    for order in itertools.permutations(
        zip((EpisodeLimit, ObservationLimit, ActionLimit), limits, strict=True)
    ):
        envs, layers = vecenv.SyncVectorEnv(uneven_counters(2, 3, 9)), {}
        for wrapper, limit in order:
            envs = layers[wrapper] = wrapper(envs, limit)
        envs.reset()
        while not envs.is_closed():
            truncated = envs.step([0, 0, 0])[3]
        assert all(layer.is_closed() for layer in layers.values())
        with pytest.raises(ClosedEnvironmentError, match=f"={min(limits)}") as caught:
            envs.reset()
        counts = (
            layers[EpisodeLimit].episode_count,
            layers[ObservationLimit].observation_count,
            layers[ActionLimit].action_count,
        )
        outcomes.add((counts, tuple(truncated), str(caught.value)))
    assert len(outcomes) == 1


@pytest.mark.parametrize("limit", [0, -1, 2.5, None])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match="max_episodes"):
        EpisodeLimit(Counter(), limit)


def test_gymnasiums_tools_accept_them():
    env = ActionLimit(gymnasium.make("CartPole-v1"), 5)
    assert gymnasium.make(env.spec).max_steps == copy.deepcopy(env).max_steps == 5
    assert env.spec.additional_wrappers[-1].entry_point.startswith("vecenv.wrappers:")
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        ActionLimit(vecenv.SyncVectorEnv(counters(2)), 2)
    )
    envs.reset()
    assert envs.step([4, 5])[4]["episode"]["r"].tolist() == [4, 5]


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_budget_around_envs_that_were_reset_already(mode):
    inner = vecenv.SyncVectorEnv(counters(2), autoreset_mode=mode)
    inner.reset()
    envs = EpisodeLimit(ActionLimit(inner, 4), 9)
    envs.step([0, 0])
    assert (envs.action_count, envs.get_attr("index")) == (2, (0, 1))
