"""Checkpoints of real simulators, and of envs that render."""

import copy
import functools
import pickle

import gymnasium
import pytest

import vecenv
from tests.support import assert_identical, assert_resumes, play
from vecenv._checkpoint.capture import atari

pytestmark = pytest.mark.peers


def _factories(env_id, count=2, **keywords):
    return [functools.partial(gymnasium.make, env_id, **keywords)] * count


@pytest.mark.parametrize(
    "env_id",
    ["HalfCheetah-v5", "Ant-v5", "ale_py:ALE/Pong-v5", "minigrid:MiniGrid-DoorKey-5x5-v0"],
)
def test_on_every_backend(backend, env_id):
    env_fns = _factories(env_id, max_episode_steps=20)
    assert_resumes(vecenv.SyncVectorEnv(env_fns), backend(env_fns), moments=(3, 3))


@pytest.mark.parametrize(
    "env_id", ["Humanoid-v5", "Reacher-v5", "Pusher-v5", "Hopper-v5", "Taxi-v4", "Pendulum-v1"]
)
def test_more_envs(env_id):
    assert_resumes(*(vecenv.SyncVectorEnv(_factories(env_id)) for _ in range(2)))


@pytest.mark.parametrize("game", ["Pong", "Breakout", "Boxing"])
def test_the_action_that_sticks_and_the_saved_run_is_undisturbed(game):
    env_fns = _factories(f"ale_py:ALE/{game}-v5", 1, frameskip=1, repeat_action_probability=0.7)
    source, target, unbroken = (vecenv.SyncVectorEnv(env_fns) for _ in range(3))
    for envs in (source, unbroken):
        envs.reset(seed=0)
        play(envs, 300)
    for steps in range(8, 30):
        vecenv.load_state(target, vecenv.save_state(source))
        expected = play(unbroken, steps)
        assert_identical([play(source, steps), play(target, steps)], [expected] * 2)
        play(target, 3)


def test_atari_preprocessing():
    def env_fn():
        env = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1)
        env = gymnasium.wrappers.AtariPreprocessing(env, terminal_on_life_loss=True)
        return gymnasium.wrappers.FrameStackObservation(env, 4)

    assert_resumes(*(vecenv.SyncVectorEnv([env_fn]) for _ in range(2)), steps=40)


class Randomised(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Hopper-v5", max_episode_steps=15))
        self.height = self.unwrapped.data.qpos[1:2]

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.unwrapped.model.body_mass[1:] *= self.np_random.uniform(0.8, 1.2)
        self.unwrapped.model.opt.gravity[2] = -self.np_random.uniform(5, 15)
        return result

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"height": self.height.copy()}


def test_a_randomised_model_and_a_view_of_the_simulator():
    assert_resumes(*(vecenv.SyncVectorEnv([Randomised] * 2) for _ in range(2)))


def test_the_model_is_stored_once():
    sizes = []
    for count in (1, 11):
        with vecenv.SharedMemoryVectorEnv(_factories("HalfCheetah-v5", count)) as envs:
            envs.reset(seed=0)
            sizes.append(len(vecenv.save_state(envs)))
    assert sizes[1] - sizes[0] < 10 * 20_000


@pytest.mark.parametrize(
    "env_ids", [("ale_py:ALE/Pong-v5", "ALE/SpaceInvaders-v5"), ("Walker2d-v5", "HalfCheetah-v5")]
)
def test_another_game_or_robot_with_the_same_spaces_is_refused(env_ids):
    source, target = (vecenv.SyncVectorEnv(_factories(env_id)) for env_id in env_ids)
    with pytest.raises(ValueError, match=r"other (envs: for env 0|settings)"):
        vecenv.load_state(target, state := vecenv.save_state(source))
    with pytest.raises(ValueError, match="other envs: for env 0"):
        vecenv.load_state(target, state, force=True)


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "FrozenLake-v1", "minigrid:MiniGrid-Empty-5x5-v0"]
)
def test_an_env_that_has_rendered(env_id):
    source, target = (
        vecenv.SyncVectorEnv(_factories(env_id, render_mode="rgb_array")) for _ in "ab"
    )
    source.reset(seed=0)
    source.render()
    assert_resumes(source, target, moments=(2,))
    vecenv.load_state(target, vecenv.save_state(source))
    assert_identical(target.render(), source.render())


def test_box2d_is_refused_or_truncated():
    source, target = (vecenv.SyncVectorEnv(_factories("LunarLander-v3")) for _ in range(2))
    source.reset(seed=0)
    with pytest.raises(ValueError, match=r"env 0 .*LunarLander\.world.*exact=False"):
        vecenv.save_state(source)
    with pytest.warns(UserWarning, match="afresh"):
        copy.deepcopy(source)
    vecenv.load_state(target, vecenv.save_state(source, exact=False))
    assert target.step([0, 0])[3].all()
    assert_identical(target.step([0, 0])[0], source.reset()[0])


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_a_pickled_sync_vector_env_is_no_fresh_one(env_id):
    envs = vecenv.SyncVectorEnv(_factories(env_id))
    envs.reset(seed=0)
    play(envs, 30)
    assert_identical(play(pickle.loads(pickle.dumps(envs)), 20), play(envs, 20))


class Switches(gymnasium.Wrapper):
    def __init__(self):
        self.tasks = {name: gymnasium.make("Hopper-v5", max_episode_steps=4) for name in "ab"}
        super().__init__(self.tasks["a"])

    def reset(self, *, seed=None, options=None):
        for task in self.tasks.values() if seed is not None else ():
            task.reset(seed=seed)
        self.env = self.tasks["b" if self.env is self.tasks["a"] else "a"]
        return self.env.reset()


def test_a_wrapper_that_switches_between_simulators():
    assert_resumes(*(vecenv.SyncVectorEnv([Switches]) for _ in range(2)))


@pytest.mark.parametrize("game", ["Qbert", "Tetris"])
def test_a_game_that_carries_more_than_ale_saves(game):
    env_fns = _factories(f"ale_py:ALE/{game}-v5", 1)
    assert_resumes(*(vecenv.SyncVectorEnv(env_fns) for _ in "ab"), moments=(0, 50), steps=30)


@pytest.mark.parametrize("is_sound", [True, False])
def test_an_untested_version_of_ale_must_pass_a_round_trip(monkeypatch, is_sound):
    envs = vecenv.SyncVectorEnv(_factories("ale_py:ALE/Pong-v5", 1))
    monkeypatch.setattr(atari, "TESTED_VERSIONS", ())
    monkeypatch.setattr(atari, "_survives_a_round_trip", atari._survives_a_round_trip.__wrapped__)
    if is_sound:
        assert_resumes(envs, vecenv.SyncVectorEnv(_factories("ale_py:ALE/Pong-v5", 1)), (3,), 5)
    else:
        monkeypatch.setattr(atari.Atari, "_held_action", lambda self: [])
        with pytest.raises(ValueError, match="sticky actions do not resume exactly in ale-py"):
            vecenv.save_state(envs)


def _filmed(folder):
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)
    return gymnasium.wrappers.RecordVideo(env, str(folder), episode_trigger=lambda _: True)


def test_a_resumed_job_films_into_its_own_folder(tmp_path):
    source, target = (
        vecenv.SyncVectorEnv([functools.partial(_filmed, tmp_path / n)]) for n in "ab"
    )
    source.reset(seed=0)
    vecenv.load_state(target, vecenv.save_state(source))
    play(target, 5)
    assert not list((tmp_path / "a").iterdir()) and list((tmp_path / "b").glob("*.mp4"))
    source.close()
    target.close()


@pytest.mark.parametrize(
    ("env_id", "mode"),
    [("highway_env:highway-fast-v0", "rgb_array"), ("minigrid:MiniGrid-Empty-5x5-v0", "human")],
)
def test_a_window_stops_neither_a_save_nor_a_copy(env_id, mode):
    source, target = (vecenv.SyncVectorEnv(_factories(env_id, 1, render_mode=mode)) for _ in "ab")
    source.reset(seed=0)
    source.render()
    vecenv.load_state(target, vecenv.save_state(source))
    twins = [target, copy.deepcopy(source), pickle.loads(pickle.dumps(source))]
    assert_identical([play(twin, 2) for twin in twins], [play(source, 2)] * 3)
