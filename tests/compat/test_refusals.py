"""Every front refuses what would silently give wrong results, or never end."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from gymnasium import spaces

from tests.toy_envs import Counter, counters, fixed
from vecenv.compat import baselines, gym21, gym26, sb3, tianshou

pytestmark = pytest.mark.peers

_PACKED = {"num_workers": 1}
_FRONTS = {
    "sb3": sb3.DummyVecEnv,
    "sb3 workers": functools.partial(sb3.SubprocVecEnv, start_method="fork", **_PACKED),
    "baselines": baselines.DummyVecEnv,
    "baselines workers": functools.partial(baselines.ShmemVecEnv, context="fork", **_PACKED),
    "gym21": gym21.SyncVectorEnv,
    "gym21 workers": functools.partial(gym21.AsyncVectorEnv, **_PACKED),
    "gym26": gym26.SyncVectorEnv,
    "gym26 pipes": functools.partial(gym26.AsyncVectorEnv, shared_memory=False, **_PACKED),
    "tianshou": tianshou.DummyVectorEnv,
    "tianshou workers": functools.partial(tianshou.ShmemVectorEnv, **_PACKED),
}
each_front = pytest.mark.parametrize("cls", _FRONTS.values(), ids=_FRONTS)
_BYTES = spaces.Box(0, 255, (2, 2), np.uint8)


@each_front
@pytest.mark.parametrize(
    ("space", "observation"),
    [(_BYTES, np.full((2, 2), 0.5)), (_BYTES, np.full((2, 2), 300)), (spaces.Discrete(5), 2.5)],
    ids=["fractions", "too large", "discrete"],
)
def test_no_cast_loses_data(cls, space, observation):
    env_fns = fixed("observation", [space.sample(), observation], space=space)
    with contextlib.closing(cls(env_fns)) as envs:
        if cls is tianshou.DummyVectorEnv:  # As Tianshou's own, it does not cast at all.
            np.testing.assert_equal(envs.step(np.zeros(2, int))[0][1], observation)
            return
        for call in (lambda: envs.step(np.zeros(2, int)), envs.reset):
            with pytest.raises(ValueError, match="observation of env 1"):
                call()


@each_front
def test_one_object_as_several_envs_is_refused(cls):
    env = Counter()
    with pytest.raises(ValueError, match="envs 0 and 1 returned the same object"):
        cls([lambda: env] * 3)


@each_front
def test_endless_factories_are_refused(cls):
    with pytest.raises(ValueError, match="too many factories"):
        cls(itertools.repeat(Counter))


_USES = {
    "sb3 actions": ("action", lambda envs, many: envs.step(many)),
    "sb3 ids": ("ids|indices", lambda envs, many: envs.get_attr("index", many)),
    "baselines actions": ("action", lambda envs, many: envs.step(many)),
    "gym21 actions": ("action", lambda envs, many: envs.step(many)),
    "gym21 seeds": ("seed", lambda envs, many: envs.seed(many)),
    "gym26 actions": ("action", lambda envs, many: envs.step(many)),
    "gym26 seeds": ("seed", lambda envs, many: envs.reset(seed=many)),
    "tianshou actions": ("action", lambda envs, many: envs.step(many)),
    "tianshou ids": ("ids?", lambda envs, many: envs.reset(many)),
    "tianshou seeds": ("seed", lambda envs, many: envs.seed(many)),
}


@pytest.mark.parametrize("many", [itertools.count, lambda: range(10**15)], ids=["endless", "long"])
@pytest.mark.parametrize("use", _USES)
def test_too_long_an_iterable_is_refused_by_name(use, many):
    name, call = _USES[use]
    with contextlib.closing(_FRONTS[use.split()[0]](counters(2))) as envs:
        envs.reset()
        with pytest.raises((TypeError, ValueError), match=f"(?i){name}"):
            call(envs, many())
        assert envs.step(np.array([1, 2]))[0].tolist() == [[0, 0, 1, 1], [1, 0, 1, 2]]
