"""`save_state` and `load_state`, with plain Python envs."""

import copy
import functools
import pickle
import socket
import threading
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from gymnasium.wrappers import vector

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, assert_resumes, play, run_script
from tests.toy_envs import Counter, Sampler, Watched, counters, one_faulty
from vecenv._checkpoint.capture.layers import state_attributes
from vecenv.wrappers import ActionLimit, EpisodeLimit

_SPACE = spaces.Dict(position=spaces.Box(0, 1, (2,)), name=spaces.Text(4))


@pytest.mark.parametrize("mode", MODES)
def test_a_run_goes_on_on_any_backend(backend, mode):
    env_fns = [functools.partial(Sampler, _SPACE)] * 5
    sync = functools.partial(vecenv.SyncVectorEnv, env_fns, autoreset_mode=mode)
    other = functools.partial(backend, env_fns, autoreset_mode=mode)
    assert_resumes(sync(), other())
    assert_resumes(other(), sync())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_gymnasiums_envs_and_wrappers(env_id):
    def wrap(env):
        env = gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)
        return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.NormalizeReward(env), 2)

    def build(mode):
        return vecenv.make_vec(env_id, 4, mode, wrappers=[wrap], max_episode_steps=12)

    with build("async") as target:
        assert_resumes(build("sync"), target)


def _wrapped(envs):
    envs = vector.NormalizeReward(vector.NormalizeObservation(vector.RecordEpisodeStatistics(envs)))
    return EpisodeLimit(ActionLimit(envs, 10_000), 1000)


def _stored_run():
    return _wrapped(vecenv.make_vec("CartPole-v1", 3, "sync", max_episode_steps=9))


@pytest.mark.everywhere
def test_vector_wrappers(backend):
    env_fns = [functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=9)] * 3
    source, target = _stored_run(), _wrapped(backend(env_fns))
    assert_resumes(source, target)
    vecenv.load_state(target, vecenv.save_state(source))
    assert (target.action_count, target.episode_count) == (
        source.action_count,
        source.episode_count,
    )


def test_settings_pending_endings_and_the_action_spaces_generator(backend):
    source, target = (backend(counters(3, length=1), autoreset_mode="Disabled") for _ in range(2))
    source.reset()
    source.set_attr("length", [1, 5, 5])
    source.set_attr("novel", "x")
    target.set_attr("stale", "y")
    source.action_space.seed(0)
    last = source.step([1, 2, 3])[0]
    vecenv.load_state(target, vecenv.save_state(source))
    assert (target.get_attr("length"), target.get_attr("novel")) == ((1, 5, 5), ("x",) * 3)
    assert_identical(target.action_space.sample(), source.action_space.sample())
    with pytest.raises(AttributeError):
        target.get_attr("stale")
    with pytest.raises(ResetNeeded, match="env 0"):
        target.step([1, 1, 1])
    mask = np.array([True, False, False])
    assert_identical(target.reset(options={"reset_mask": mask})[0][1:], last[1:])


def test_a_restart_after_loading_knows_what_the_saved_run_knew():
    def build():
        return vecenv.AsyncVectorEnv(one_faulty(toy_envs.kill), on_failure="restart")

    with build() as source, build() as target:
        source.reset(seed=4)
        source.set_attr("length", 2)
        source.set_autoreset(seed=[7, 8, None], options={"level": 1})
        source.step([1, 1, 1])
        vecenv.load_state(target, vecenv.save_state(source))
        for actions in ([1, 1, 9], [1, 1, 1]):
            assert_identical(target.step(actions), source.step(actions))
        for name in ("length", "last_options", "np_random_seed"):
            assert target.get_attr(name) == source.get_attr(name)


class Aliased(Counter):
    __slots__ = ("total",)

    def __init__(self):
        super().__init__(length=99)
        self.total, self.tail, self.big = 0, self.state[2:], np.zeros(5000)
        self.method, self.me = self.add, self

    def step(self, action):
        state, *outcome, _ = super().step(action)
        self.total += 1
        self.big[0] += action
        info = {"tail": self.tail.copy(), "total": self.total, "big": self.big[0]}
        return state, *outcome, {**info, "is_me": self.me is self is self.method.__self__}


def test_views_slots_and_references_to_the_env_itself():
    assert_resumes(*(vecenv.SyncVectorEnv([Aliased] * 2) for _ in range(2)))


@pytest.mark.parametrize(
    ("world", "view"),
    [
        (np.zeros((3, 3), order="F"), lambda world: world[0]),
        (np.zeros((2, 3, 4)).transpose(1, 0, 2), lambda world: world[:, 0]),
        (np.zeros(5), lambda world: np.lib.stride_tricks.sliding_window_view(world, 2)),
    ],
)
def test_views_of_any_layout_stay_views(world, view):
    assert_resumes(*(vecenv.SyncVectorEnv([lambda: Watched(world.copy("K"), view)]) for _ in "ab"))


def test_a_restored_lambda_follows_the_scripts_globals(tmp_path):
    body = """
        def build(offset=10):
            return gymnasium.wrappers.TransformReward(Counter(), lambda r: r * scale + offset)

        scale, (source, target) = 1, (vecenv.SyncVectorEnv([build]) for _ in "ab")
        vecenv.load_state(target, vecenv.save_state(source))
        scale = 5
        print(source.step([1])[1], target.step([1])[1])
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[15.] [15.]\n", result.stderr


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_another_process_and_the_scripts_own_classes(tmp_path, context):
    preamble = """import enum, os, numpy as np, vecenv
from tests.toy_envs import Counter
class Phase(enum.Enum):
    UP, DOWN = 1, 2
class Swings(Counter):
    def reset(self, **arguments):
        self.phase = Phase.UP
        return super().reset(**arguments)
    def step(self, action):
        self.phase = Phase.DOWN if self.phase is Phase.UP else Phase.UP
        return self.state, self.phase.value + self.np_random.random(), False, False, {}
"""
    body = f"""
        path = {str(tmp_path / "state")!r}
        if os.path.exists(path):
            envs = vecenv.AsyncVectorEnv([Swings] * 2, context={context!r})
            vecenv.load_state(envs, open(path, "rb").read())
        else:
            envs = vecenv.SyncVectorEnv([Swings] * 2)
            envs.reset(seed=0)
            open(path, "wb").write(vecenv.save_state(envs))
        print([envs.step([0, 0])[1].tolist() for _ in range(3)])
    """
    first, second = (run_script(tmp_path, body, preamble=preamble) for _ in range(2))
    assert first.stdout == second.stdout != "", second.stderr


class Holds(Counter):
    def __init__(self, make):
        super().__init__(length=99)
        self.handle = make()

    def step(self, action):
        return super().step(action)[0], self.np_random.random(), False, False, {}

    def close(self):
        getattr(self.handle, "close", int)()


class Forgetful(Counter, EzPickle):
    def __init__(self, *arguments):
        Counter.__init__(self, length=99)
        EzPickle.__init__(self, *arguments)
        self.extra = [make() for make in arguments]


class Speaks(Holds):
    def state_dict(self):
        return {"state": self.state, "generator": self.np_random}

    def load_state_dict(self, state):
        self.state, self.np_random = state["state"], state["generator"]


_HANDLES = {
    "lock": threading.Lock,
    "socket": socket.socket,
    "file": lambda: open(__file__),  # noqa: SIM115
    "generator": lambda: (step for step in ()),
    "buried env": lambda: [[Forgetful()]],
}


@pytest.mark.parametrize("kind", _HANDLES)
def test_what_cannot_be_captured_is_refused_unless_the_env_speaks_for_itself(backend, kind):
    envs = backend([Counter, functools.partial(Holds, _HANDLES[kind])])
    pattern = r"env 1 .*`Holds.handle`.*state_dict\(\).*load_state_dict\(state\).*exact=False"
    with pytest.raises(ValueError, match=pattern):
        vecenv.save_state(envs)
    assert envs.step([1, 1])[1][0] == 1
    assert_resumes(*(backend([functools.partial(Speaks, _HANDLES[kind])] * 2) for _ in range(2)))


@pytest.mark.parametrize("mode", MODES)
def test_an_inexact_env_keeps_its_generator_and_reports_a_truncation(backend, mode):
    env_fns = [functools.partial(Counter, 0, 99), functools.partial(Holds, threading.Lock)]
    source, target = (backend(env_fns, autoreset_mode=mode) for _ in range(2))
    source.reset(seed=0, options={"task": 1})
    source.set_attr("index", 5)
    last = source.step([1, 2])[0]
    vecenv.load_state(target, vecenv.save_state(source, exact=False))
    assert target.np_random[1].bit_generator.state == source.np_random[1].bit_generator.state
    assert (target.get_attr("index"), target.get_attr("last_options")[1]) == ((5, 5), {"task": 1})
    observations, rewards, _, truncated, infos = target.step([3, 3])
    assert truncated.tolist() == infos["restarted"].tolist() == [False, True]
    assert (observations[0, 2], rewards.tolist()) == (2, [3, 0])
    assert_identical(infos["final_obs"][1] if mode is MODES[1] else observations[1], last[1])


def test_a_vector_wrapper_that_cannot_be_captured():
    envs = vecenv.VectorWrapper(vecenv.SyncVectorEnv(counters(1)))
    envs.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"VectorWrapper\.lock"):
        vecenv.save_state(envs, exact=False)


def test_bad_state_changes_nothing(backend):
    def build(env_fns, wrap=vector.NormalizeReward, **options):
        envs = wrap(backend(env_fns, **options))
        envs.reset(seed=0)
        return envs

    envs, reference = build(counters(2)), build(counters(2))
    source = build(counters(2))
    play(source, 2)
    good = vecenv.save_state(source)
    others = [
        build(counters(3)),
        build(counters(2), autoreset_mode="SameStep"),
        build(counters(2), vecenv.VectorWrapper),
        build([Counter, Aliased]),
        build([Counter, lambda: gymnasium.wrappers.TimeLimit(Counter(), 5)]),
        build([functools.partial(Sampler, _SPACE)] * 2),
    ]
    cases = [(vecenv.save_state(other), "other envs") for other in others]
    cases += [(good[:length], "cut short") for length in (0, 20, 60, len(good) - 1)]
    cases += [(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], "damaged") for at in (0, 30, -9)]
    cases += [(good[:15] + b"\x63" + good[16:], "later release"), (pickle.dumps(1), "no state")]
    for state, text in cases:
        with pytest.raises(ValueError, match=text):
            vecenv.load_state(envs, state)
    with pytest.raises(TypeError, match="bytes"):
        vecenv.load_state(envs, "checkpoint.bin")
    assert_identical(play(envs, 5), play(reference, 5))


def test_guards(backend):
    envs = backend(one_faulty(toy_envs.throw(KeyError)))
    envs.reset()
    state = vecenv.save_state(envs)
    envs.step_async([9, 9, 9])
    with pytest.raises(vecenv.AlreadyPendingCallError):
        vecenv.save_state(envs)
    with pytest.raises(KeyError):
        envs.step_wait()
    with pytest.raises(ResetNeeded):
        vecenv.save_state(envs)
    vecenv.load_state(envs, bytearray(state))
    assert envs.step([1, 1, 1])[0][:, 2].tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="vecenv's"):
        vecenv.save_state(gymnasium.vector.SyncVectorEnv(counters(1)))


@pytest.mark.parametrize("mode", MODES)
def test_joined_vector_envs(mode):
    env_fn = functools.partial(Sampler, _SPACE)
    inner = [
        functools.partial(cls, [env_fn] * 2, autoreset_mode=mode)
        for cls in (vecenv.SyncVectorEnv, gymnasium.vector.SyncVectorEnv, vecenv.ThreadVectorEnv)
    ]
    with vecenv.ConcatVectorEnv(inner) as source, vecenv.ConcatVectorEnv(inner, 2) as target:
        assert_resumes(source, target)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_is_exact_or_warns(clone):
    envs = vecenv.SyncVectorEnv([Forgetful, Counter])
    envs.reset()
    envs.step([1, 1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twin = clone(envs)
    assert_identical(play(twin, 4), play(envs, 4))
    envs.envs[0].extra = threading.Lock()
    with pytest.warns(UserWarning, match=r"afresh.*Forgetful\.extra"):
        clone(envs)


def test_a_copy_warns_of_a_simulator_that_is_held_at_any_depth():
    class Simulator(EzPickle):
        pass

    envs = vecenv.SyncVectorEnv([Counter])
    envs.envs[0].tasks = [("run", {"simulator": Simulator()})]
    with pytest.warns(UserWarning, match="start afresh.*Counter.tasks"):
        copy.deepcopy(envs)


@pytest.mark.parametrize(
    ("start", "finish"),
    [
        (lambda envs: envs.step_async(np.array([1, 2])), "step_wait"),
        (lambda envs: envs.step_async([1, 2]), "step_wait"),
        (lambda envs: envs.reset_async(seed=3), "reset_wait"),
        (lambda envs: envs.call_async("add", 2), "call_wait"),
    ],
)
def test_a_copy_is_refused_while_a_call_is_pending(start, finish):
    envs, untouched = (vecenv.SyncVectorEnv(counters(2)) for _ in "ab")
    for each in (envs, untouched):
        each.reset(seed=0)
        start(each)
    expected = getattr(untouched, finish)(), untouched.step([1, 1])
    with pytest.raises(vecenv.AlreadyPendingCallError, match="`copy`"):
        copy.deepcopy(envs)
    assert_identical((getattr(envs, finish)(), envs.step([1, 1])), expected)


def test_our_classes_store_the_state_that_they_name_and_a_subclass_its_own():
    class Counting(vecenv.SyncVectorEnv):
        pass

    def build(limit):
        return ActionLimit(Counting([Counter] * 2), limit)

    source, target = build(100), build(4)
    source.reset()
    source.step([1, 1])
    source.env.level = 3
    assert set(state_attributes(source.env)) == {*Counting._saved, "level"}
    vecenv.load_state(target, vecenv.save_state(source))
    assert (target.env.level, target.action_count, target.max_steps) == (3, 2, 4)
