"""States that releases wrote, and that need the peers: tests/stored/README.rst."""

import functools

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.stored import samples
from tests.support import STORED, assert_close, play

pytestmark = pytest.mark.peers


def _factories(env_id, count=2, **keywords):
    return [functools.partial(gymnasium.make, env_id, **keywords)] * count


@pytest.mark.parametrize(
    ("name", "env_id"), [("mujoco", "Hopper-v5"), ("atari", "ale_py:ALE/Pong-v5")]
)
def test_a_simulators_state_of_format_1(name, env_id):
    source, target = (vecenv.SyncVectorEnv(_factories(env_id, 1)) for _ in "ab")
    source.reset(seed=0)
    play(source, 9)
    stored = STORED / f"state-1-{name}.bin"
    vecenv.load_state(target, stored.read_bytes())
    for ours, theirs in zip(play(target, 10), play(source, 10), strict=True):
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)  # Processors round differently.


@pytest.mark.parametrize("name", ["mujoco", "atari"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_simulators_state_as_stored(name, version):
    build = getattr(samples, name)
    source, target = samples.played(build()), build()
    vecenv.load_state(target, (STORED / f"state-{version}-{name}.bin").read_bytes())
    assert_close(play(target, 30), play(source, 30))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_sb3_front_under_vec_normalize_as_stored(version):
    source, target = samples.played_sb3(samples.sb3()), samples.sb3()
    vecenv.load_state(target, (STORED / f"state-{version}-sb3.bin").read_bytes())
    ours, theirs = (samples.play_sb3(envs, 16) for envs in (target, source))
    for *_, infos in ours + theirs:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    assert_close(ours, theirs)
