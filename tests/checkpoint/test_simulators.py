"""Checkpoints of real simulators, games and SB3's wrappers."""

import contextlib
import copy
import functools
import pickle

import gymnasium
import numpy as np
import pybullet
import pytest
import scipy.stats
import torch
from mpe2 import simple_spread_v4
from pybullet_utils.bullet_client import BulletClient
from stable_baselines3.common.env_util import make_vec_env

import vecenv
from tests.checkpoint.checkpoint_envs import holding
from tests.support import MODES, STORED, assert_identical, assert_resumes, play
from tests.toy_envs import Counter, Skirmish
from vecenv._capture import atari
from vecenv.compat import sb3, supersuit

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
    with pytest.raises(ValueError, match="other envs: for env 0"):
        vecenv.load_state(target, vecenv.save_state(source))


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


def _tensors(env):
    def advance(held):
        weights, optimizer, data, shared, array = held
        weights.square().sum().backward()
        if env.state[2] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        array += 1
        return weights.tolist(), data.tolist(), shared.tolist()

    weights, array = torch.nn.Parameter(torch.ones(3)), np.zeros(4, np.float32)
    optimizer = torch.optim.Adam([weights], 0.1)
    return (weights, optimizer, weights.detach()[1:], torch.from_numpy(array)[1:], array), advance


def test_gradients_and_memory_that_tensors_share():
    assert_resumes(
        *(vecenv.SyncVectorEnv(holding(_tensors)) for _ in "ab"), moments=(1, 2), steps=5
    )
    hooked = torch.ones(1, requires_grad=True)
    hooked.register_hook(abs)
    with pytest.raises(ValueError, match="would lose its hooks"):
        vecenv.save_state(vecenv.SyncVectorEnv(holding(lambda env: (hooked, id))))


def _more_tensors(env):
    def advance(held):
        table, row, negated, computed, growing = held
        table += 1
        computed *= 2
        growing.resize_(len(growing) + 100)
        return row.tolist(), negated.tolist(), computed.tolist(), len(growing)

    table, computed = torch.zeros(4, 2), torch.ones(1, requires_grad=True) * 2
    negated = torch.tensor([1 + 2j]).conj().imag
    return (table, table[1].numpy(), negated, computed, torch.zeros(2)), advance


def test_an_array_inside_a_tensor_and_tensors_that_are_not_plain():
    assert_resumes(*(vecenv.SyncVectorEnv(holding(_more_tensors)) for _ in "ab"), (1, 2), 3)


def test_a_frozen_distribution_draws_from_the_targets_global_generator():
    def make(env):
        return (scipy.stats.norm(), torch.default_generator), lambda held: held[0].rvs()

    envs = vecenv.SyncVectorEnv(holding(make, 3))
    vecenv.load_state(envs, vecenv.save_state(envs))
    assert len(set(envs.step([0] * 3)[4]["seen"])) == 3
    assert envs.envs[0].held[1] is torch.default_generator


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


def test_pybullet_is_refused():
    def connect(env):
        return BulletClient(), id

    class Raw(Counter):
        def __init__(self):
            super().__init__()
            self.client = pybullet.connect(pybullet.DIRECT)

    for env_fns in (holding(connect), [Raw]):
        with pytest.raises(ValueError, match=r"env 0 .*uses PyBullet"):
            vecenv.save_state(vecenv.SyncVectorEnv(env_fns))
