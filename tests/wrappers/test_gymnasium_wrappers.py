"""Each of Gymnasium's vector wrappers gives the same on our classes as on its own."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import vector

import vecenv
from tests.support import assert_identical
from tests.toy_envs import Counter, Sampler, counters

pytestmark = pytest.mark.peers

_IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
_WRAPPERS = {
    "ArrayConversion": (np, np),
    "ClipAction": (),
    "ClipReward": (0.2, 0.4),
    "DictInfoToList": (),
    "DtypeObservation": (np.float32,),
    "FilterObservation": (["a"],),
    "FlattenObservation": (),
    "GrayscaleObservation": (),
    "NormalizeObservation": (),
    "NormalizeReward": (),
    "RescaleAction": (0.0, 1.0),
    "RescaleObservation": (-1.0, 1.0),
    "ReshapeObservation": ((64, 3),),
    "ResizeObservation": ((4, 4),),
    "TransformAction": (np.negative,),
    "TransformObservation": (np.negative,),
    "TransformReward": (np.negative,),
    "VectorizeTransformAction": (gymnasium.wrappers.ClipAction,),
    "VectorizeTransformObservation": (gymnasium.wrappers.FlattenObservation,),
    "VectorizeTransformReward": (functools.partial(gymnasium.wrappers.ClipReward, max_reward=0.5),),
}
_TESTED_BELOW = {"RecordEpisodeStatistics", "NumpyToTorch", "RecordVideo", "HumanRendering"}
classes = pytest.mark.parametrize("cls", [vecenv.SyncVectorEnv, vecenv.SharedMemoryVectorEnv])


def test_no_wrapper_for_numpy_envs_is_left_out():
    assert set(vector.__all__) - {"JaxToNumpy", "JaxToTorch"} == _WRAPPERS.keys() | _TESTED_BELOW


@classes
@pytest.mark.parametrize("name", _WRAPPERS)
def test_same_results(cls, name):
    special = {
        "FilterObservation": spaces.Dict(a=_IMAGE, b=_IMAGE),
        "RescaleObservation": spaces.Box(0, 9, (2,)),
    }
    env_fns = [functools.partial(Sampler, special.get(name, _IMAGE), spaces.Box(-2, 2, (2,)))] * 3
    if name == "ArrayConversion":
        env_fns = [functools.partial(gymnasium.make, "Pendulum-v1")] * 3
    ours, theirs = (
        getattr(vector, name)(c(env_fns), *_WRAPPERS[name])
        for c in (cls, gymnasium.vector.SyncVectorEnv)
    )
    assert_identical(ours.reset(seed=0), theirs.reset(seed=0))
    theirs.action_space.seed(0)
    for _ in range(15):
        actions = theirs.action_space.sample()
        assert_identical(ours.step(actions), theirs.step(actions))
    ours.close()
    assert ours.closed


@classes
def test_statistics_and_torch(cls):
    envs = vector.NumpyToTorch(vector.RecordEpisodeStatistics(cls(counters(2, length=2))))
    envs.reset()
    envs.step(torch.tensor([1, 2]))
    assert envs.step(torch.tensor([3, 4]))[4]["episode"]["r"].tolist() == [4, 6]
    envs.close()


@classes
def test_collect_films_just_the_episodes_that_it_returns(cls, tmp_path):
    def make(length):
        folder = str(tmp_path / str(length))
        return gymnasium.wrappers.RecordVideo(Counter(length=length), folder, lambda _: True)

    with cls([functools.partial(make, length) for length in (2, 12)]) as envs:
        vecenv.collect(envs, lambda rows: [1] * len(rows), n_episode=2)
    assert len(list(tmp_path.glob("*/*.mp4"))) == 2


@classes
@pytest.mark.parametrize("shown", [False, True])
def test_rendering(cls, shown, tmp_path):
    inner = cls([functools.partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")] * 2)
    envs = (
        vector.HumanRendering(inner)
        if shown
        else vector.RecordVideo(inner, str(tmp_path / "videos"))
    )
    envs.reset(seed=0)
    for _ in range(3):
        envs.step(np.array([0, 1]))
    assert envs.window is not None if shown else envs.recording
    envs.close()
    assert len(list(tmp_path.glob("videos/*.mp4"))) == (not shown)
