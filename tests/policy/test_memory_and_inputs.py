"""Policies with memory, masks and ragged extras, against plain loops."""

import asyncio
import collections
import functools
import gc
import pickle
import random
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import vector

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, run_script
from tests.toy_envs import Counter, Fixed, counters, one_faulty, uneven_counters
from vecenv import SyncVectorEnv, collect, rollout
from vecenv._engine.workers import resources

_ALL = ["infos", "env_ids"]


class Masked(Counter):
    """Allows one action in each step, and lasts as long as its seed says."""

    steps = 0

    def _with_mask(self, info):
        self.allowed = int(self.np_random.integers(8))
        return {**info, "mask": np.arange(8) == self.allowed}

    def reset(self, *, seed=None, options=None):
        self.length = self.length if seed is None else seed % 5 + 1
        observation, info = super().reset(seed=seed, options=options)
        return observation, self._with_mask(info)

    def step(self, action):
        assert action == self.allowed
        self.steps += 1
        *outcome, info = super().step(action)
        return *outcome, self._with_mask(info)


def _recurrent(observations, memory, starts, infos, env_ids):
    assert not infos.keys() & {"final_obs", "final_info"} and starts.dtype == bool
    memory["age"][starts] = 0
    new = {"age": memory["age"] + 1, "pair": (memory["pair"][0] + observations[:, 3:],)}
    tokens = [list(range(age)) for age in new["age"]]
    extras = {"age": new["age"], "id": env_ids, "start": starts, "tokens": tokens}
    return infos["mask"].argmax(1), new, extras


def _memory(count):
    return {"age": np.full(count, 7), "pair": (np.zeros((count, 1), np.float32),)}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.everywhere
def test_a_rollout_is_the_plain_loop(backend, mode):
    envs = backend([Masked] * 5, autoreset_mode=mode)
    peer = gymnasium.vector.SyncVectorEnv([Masked] * 5, autoreset_mode=mode)
    envs.reset(seed=0)
    (observations, infos), starts, ended = peer.reset(seed=0), np.ones(5, bool), np.zeros(5, bool)
    memory, given = _memory(5), _memory(5)
    for num_steps in (1, 6, 3):
        before = pickle.dumps(given)
        steps = rollout(envs, _recurrent, num_steps, memory=given, inputs=_ALL, extras=True)
        assert pickle.dumps(given) == before
        for step in range(num_steps):
            assert_identical(steps.starts[step], starts)
            own = {key: value for key, value in infos.items() if "final" not in key}
            actions, memory, extras = _recurrent(observations, memory, starts, own, np.arange(5))
            assert_identical(steps.actions[step], actions)
            for key in ("age", "id"):
                assert_identical(steps.extras[key][step], extras[key])
            assert [row.tolist() for row in steps.extras["tokens"][step]] == extras["tokens"]
            observations, _, done, _, infos = peer.step(actions)
            starts, ended = done if mode is MODES[1] else ended, done
        assert_identical((steps.memory, steps.starts[-1]), (memory, starts))
        given = steps.memory
        # The next rollout goes on in another vector env, after a load.
        envs, state = backend([Masked] * 5, autoreset_mode=mode), vecenv.save_state(envs)
        vecenv.load_state(envs, state)


def _report(observations, starts, infos):
    turns = infos.get("t", np.zeros(len(starts), int))
    return [1] * len(starts), {"start": starts, "t": turns}


def _first_inputs(envs):
    extras = rollout(envs, _report, 1, inputs=["starts", "infos"], extras=True).extras
    return extras["start"][0].tolist(), extras["t"][0].tolist()


def test_the_first_inputs_after_each_kind_of_call(backend):
    envs = backend(counters(3, length=99))
    envs.reset()
    envs.step([1, 1, 1])
    assert _first_inputs(envs) == ([False] * 3, [1, 1, 1])
    envs.select([2]).step([1])
    envs.reset(options={"reset_mask": np.arange(3) == 0})
    assert _first_inputs(envs) == ([True, False, False], [0, 2, 3])


def test_the_starts_of_joined_envs():
    def inner(mode):
        return SyncVectorEnv(uneven_counters(1, 2), autoreset_mode=mode)

    for mode in MODES[:2]:
        results = []
        for envs in (vecenv.ConcatVectorEnv([functools.partial(inner, mode)]), inner(mode)):
            envs.reset()
            results.append(rollout(envs, lambda rows: [1, 1], 7).starts)
        assert_identical(*results)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("fault", [toy_envs.kill, toy_envs.throw(KeyError)])
def test_inputs_and_memory_survive_a_restart(mode, fault):
    def policy(observations, memory, starts, infos):
        assert "t" in infos or "start" in infos  # Even while the only env of a worker is lost.
        memory[starts] = 0
        return (
            observations[:, 2].astype(int) + 1,
            memory + 1,
            {"age": memory, "copy": [id(marker)]},
        )

    marker = []
    with vecenv.AsyncVectorEnv(
        one_faulty(fault, count=1, at=0), on_failure="restart", autoreset_mode=mode
    ) as envs:
        envs.reset()
        steps = rollout(envs, policy, 16, memory=np.zeros(1, int), inputs=["infos"], extras=True)
    assert steps.truncated.any()
    assert_identical(steps.extras["age"][steps.starts[:-1]], np.zeros(steps.starts[:-1].sum(), int))
    last_start = np.flatnonzero(steps.starts[:-1, 0])[-1]
    assert steps.memory.tolist() == [16 - last_start] and last_start > 0
    assert len(set(steps.extras["copy"][:6, 0])) == 1, "one copy of the policy"


def test_a_slow_import_after_a_lost_worker_is_allowed_for():
    class Slow:
        def __reduce__(self):
            return toy_envs.nap, ()

    slow = Slow()
    with vecenv.AsyncVectorEnv(
        counters(1), on_failure="restart", step_timeout=0.3, max_restarts=1
    ) as envs:
        envs.reset()
        envs.processes[0].kill()
        assert rollout(envs, lambda rows: [slow or 1], 30).truncated.sum() == 1


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.everywhere
def test_large_frames(shared_memory):
    class Frames(Counter):
        def __init__(self):
            super().__init__(length=99)
            self.observation_space = spaces.Dict(
                image=spaces.Box(0, 255, (300, 200), np.uint8), name=spaces.Text(2)
            )

        def reset(self, **arguments):
            return {"image": np.zeros((300, 200), np.uint8), "name": "0"}, {}

        def step(self, action):
            if action == 9:
                toy_envs.leave()
            return (
                {"image": np.full((300, 200), action, np.uint8), "name": str(action)},
                0,
                False,
                False,
                {},
            )

    def policy(rows):
        return rows["image"][:, 0, 0].astype(int) + 1

    with vecenv.AsyncVectorEnv(
        [Frames] * 3, shared_memory, num_workers=2, on_failure="restart"
    ) as envs:
        envs.reset()
        first, second = rollout(envs, policy, 6), rollout(envs, policy, 6)
        first.observations["image"][-1] = 77
    assert (np.arange(6) == first.observations["image"][:-1].T).all()
    assert (second.observations["image"].T == [6, 6, 0, 1, 2, 3, 4]).all()
    assert first.observations["name"][3] == ("3",) * 3


def _steps_held():
    gc.collect()
    return sum(type(each).__name__ == "_StepLog" for each in gc.get_objects())


def test_a_rollout_that_fails_is_freed():
    with vecenv.AsyncVectorEnv(one_faulty(toy_envs.throw(KeyError), count=1, at=0)) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            rollout(envs, lambda _: [9], 5)
        assert envs.call("run", _steps_held) == (0,)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "900000000", "memory.current": "800000000"},
        {"memory/memory.limit_in_bytes": "900000000", "memory/memory.usage_in_bytes": "800000000"},
    ],
)
def test_the_size_guard_counts_a_containers_limit(tmp_path, monkeypatch, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    with pytest.raises(ValueError, match=r"0\.1 GB are available"):
        rollout(SyncVectorEnv(counters(2)), lambda _: [1, 1], 10**6)
    (tmp_path / name).with_name("memory.stat").write_text("anon 5\ninactive_file 300000000\n")
    assert resources.usable_memory() == 400_000_000


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_policy_leaves_the_scripts_env_class_alone(tmp_path, context):
    body = f"""
        class Levels(Counter):
            level = 0
            def rise(self):
                type(self).level += 1
                return self.level

        with vecenv.AsyncVectorEnv([Levels], context={context!r}) as envs:
            envs.call("rise")
            vecenv.rollout(envs, lambda rows: [len(Levels.__name__)], 1)
            print(envs.call("rise"))
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "(2,)\n", result.stderr


def test_more_generators_get_a_stream_for_each_worker(workers):
    parent, legacy = np.random.default_rng(0), np.random.RandomState(np.random.PCG64(0))

    def policy(rows):
        child = parent.spawn(1)[0] if hasattr(parent, "spawn") else parent
        return [1], {"draws": [[child.random(), legacy.rand(), random.random()]]}

    envs, before = workers(counters(2, length=99)), random.getstate()
    first, second = (rollout(envs, policy, 3, extras=True, seed=1).extras["draws"] for _ in "ab")
    assert_identical(first, second)
    assert len(np.unique(first)) == 3 * 2 * 3 and random.getstate() == before


@pytest.mark.parametrize("function", [rollout, collect])
@pytest.mark.parametrize(
    ("keywords", "result", "text"),
    [
        ({"inputs": ["Infos"]}, None, "may name"),
        ({"memory": np.zeros((1, 2, 4))}, None, r"2 envs.*\(1, 2, 4\).*transpose"),
        ({"memory": [np.zeros(2), np.zeros(2)]}, None, "tuple or dict.*list"),
        ({"memory": [0, 0]}, np.ones(2, int), r"a pair: \(actions, memory\)"),
        ({"memory": np.zeros(2)}, ([1, 1], np.zeros(3)), r"new memory.*\(2,\).*\(3,\)"),
        ({"memory": (np.zeros(2),)}, ([1, 1], np.zeros(2)), "tuple of 1"),
    ],
)
def test_bad_input_names_its_cause(function, keywords, result, text):
    envs, amount = SyncVectorEnv(counters(2)), "num_steps" if function is rollout else "n_episode"
    with pytest.raises((TypeError, ValueError), match=text):
        function(envs, lambda *_, **__: result, **{amount: 2}, **keywords)


# collect


def _check_tasks(envs, policy=_recurrent):
    """Returns how many rows the policy was asked about."""
    asked = []

    def counting(observations, **inputs):
        asked.append(len(observations))
        return policy(observations, **inputs)

    keywords = {"memory": _memory(envs.num_envs), "inputs": _ALL, "extras": True}
    episodes = collect(envs, counting, episode_seeds=range(11), **keywords)
    for seed, episode in enumerate(episodes):
        ages = list(range(1, seed % 5 + 2))
        assert episode.extras["age"].tolist() == ages and len(episode) == len(ages)
        assert episode.extras["start"].tolist() == [age == 1 for age in ages]
        assert episode.extras["id"].tolist() == [episode.env_id] * len(ages)
        assert [len(tokens) for tokens in episode.extras["tokens"]] == ages
        assert episode.extras["tokens"].dtype.hasobject == (len(ages) > 1)
    assert len(vecenv.join_episodes(episodes)) == 31
    return sum(asked)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_envs", [1, 4])
def test_only_busy_envs_are_asked_about_and_stepped(backend, mode, num_envs):
    envs = backend([Masked] * num_envs, autoreset_mode=mode)
    assert _check_tasks(envs) == sum(envs.get_attr("steps")) == 31


@pytest.mark.parametrize("mode", MODES[:2])
def test_on_a_pool(mode):
    with vecenv.AsyncPool([Masked] * 4, 2, 2, autoreset_mode=mode) as pool:
        assert _check_tasks(pool) == sum(pool.get_attr("steps")) == 31


@pytest.mark.parametrize("mode", MODES)
def test_under_a_wrapper_idle_envs_rest_too(mode):
    asked = []
    envs = vecenv.VectorWrapper(SyncVectorEnv(uneven_counters(1, 9), autoreset_mode=mode))
    collect(envs, lambda rows: asked.extend(rows) or [1] * len(rows), n_episode=2, inputs=[])
    assert len(asked) == 10
    envs = SyncVectorEnv([Masked] * 4, autoreset_mode=mode)
    assert _check_tasks(vecenv.VectorWrapper(envs)) == sum(envs.get_attr("steps")) == 31


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [lambda envs: envs, vecenv.VectorWrapper])
def test_quotas_give_the_same_episodes_with_the_new_keywords(mode, wrap):
    def run(**keywords):
        envs = wrap(SyncVectorEnv(uneven_counters(1, 7, 3), autoreset_mode=mode))
        episodes = collect(
            envs, lambda rows, **_: rows[:, 2].astype(int), n_episode=8, infos=True, **keywords
        )
        ordered = sorted(episodes, key=lambda episode: episode.env_id)
        return vars(vecenv.join_episodes(ordered)), [episode.infos for episode in ordered]

    np.testing.assert_equal(run(inputs=["starts"]), run())


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.everywhere
def test_an_async_policy_keeps_its_loop(in_notebook):
    loops, asked = set(), []

    async def policy(observations):
        await asyncio.sleep(0)
        loops.add(asyncio.get_running_loop())
        asked.append(len(observations))
        return [1] * len(observations)

    def use():
        envs = SyncVectorEnv(uneven_counters(1, 5))
        return [len(each) for _ in "ab" for each in collect(envs, policy, episode_seeds=[0, 1])]

    async def notebook():
        return use()

    assert (asyncio.run(notebook()) if in_notebook else use()) == [1, 5] * 2
    assert (len(loops), sum(asked)) == (1, 12)
    with pytest.raises(TypeError, match="Use `collect`"):
        rollout(SyncVectorEnv(counters(1)), policy, 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [lambda envs: envs, vecenv.VectorWrapper])
def test_each_task_runs_on_the_env_that_it_names(mode, wrap):
    envs, ids = wrap(SyncVectorEnv(uneven_counters(1, 9, 2), autoreset_mode=mode)), [1, 2, 1, 2, 2]
    episodes = collect(
        envs, lambda rows: [0] * len(rows), episode_seeds=range(5), episode_env_ids=np.array(ids)
    )
    assert [(e.seed, e.env_id, len(e)) for e in episodes] == [
        (s, i, (1, 9, 2)[i]) for s, i in enumerate(ids)
    ]
    for bad, text in [([0], "1 entries for 2"), ([0, 3], "from 0 to 2"), ([0, 0.5], "integers")]:
        with pytest.raises(ValueError, match=text):
            collect(envs, id, episode_seeds=[0, 1], episode_env_ids=bad)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("keywords", [{}, {"inputs": []}])
def test_an_exception_carries_the_finished_episodes(error, keywords):
    class Fails(Counter):
        def reset(self, *, seed=None, options=None):
            if seed == 9:
                raise error
            return super().reset(seed=seed, options=options)

    with pytest.raises(error) as caught:
        collect(
            SyncVectorEnv([Fails] * 3),
            lambda rows: [1] * len(rows),
            episode_seeds=range(10),
            **keywords,
        )
    assert [episode.seed for episode in caught.value.episodes] == list(range(9))


def test_a_vector_wrappers_info_stays_with_the_episode_that_ended():
    class Notes(vecenv.VectorWrapper):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, {
                **infos,
                "turn": outcome[0][:, 2],
                "ended": outcome[2],
                "_ended": outcome[2],
            }

        def reset(self, **arguments):
            observations, infos = super().reset(**arguments)
            return observations, {**infos, "turn": observations[:, 2]}

    envs = Notes(SyncVectorEnv(uneven_counters(2, 3), autoreset_mode="SameStep"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        envs = vector.RecordEpisodeStatistics(envs)
    for episode in collect(envs, lambda rows: [1] * len(rows), n_episode=4, infos=True):
        assert episode.infos[0] == {"start": True, "turn": 0}
        assert episode.infos[-1].keys() == {"t", "episode", "ended"}


@pytest.mark.parametrize("mode", MODES[1:])
def test_tasks_that_begin_together_are_reset_together(mode):
    calls = collections.Counter()

    class Counts(vecenv.VectorWrapper):
        def reset(self, **arguments):
            calls["reset"] += 1
            return super().reset(**arguments)

    envs = Counts(SyncVectorEnv([Counter] * 20, autoreset_mode=mode))
    collect(
        envs,
        lambda _: [0] * 20,
        episode_seeds=range(40),
        options=[{"task": at} for at in range(40)],
    )
    assert calls["reset"] == 2
    assert mode is MODES[1] or [each["task"] for each in envs.env.get_attr("last_options")] == list(
        range(20, 40)
    )


def test_an_env_with_only_a_vector_class_is_told_what_works():
    def vector_only(num_envs):
        return gymnasium.vector.SyncVectorEnv([Fixed] * num_envs)

    spec = gymnasium.envs.registration.EnvSpec("VectorOnly-v0", vector_entry_point=vector_only)
    envs = vecenv.make_vec(spec, 2)
    with pytest.raises(TypeError, match=r"SyncVectorEnv\(envs.unwrapped.env_fns\)") as caught:
        rollout(envs, id, 1)
    assert "mode" not in str(caught.value)
    assert SyncVectorEnv(envs.unwrapped.env_fns).num_envs == 2


@pytest.mark.parametrize(
    ("first", "grow", "last"),
    [
        ("", lambda old: old + "ab", "ab" * 5),
        ([], lambda old: [*old, "hi"], ["hi"] * 5),
        (0, lambda old: old + 0.5, 2.5),
    ],
)
def test_one_envs_new_memory_leaves_the_others_whole(first, grow, last):
    def policy(observations, memory, starts):
        new = [
            first if is_start else grow(old) for old, is_start in zip(memory, starts, strict=True)
        ]
        return [1] * len(new), new, {"new": new}

    with vecenv.AsyncPool(uneven_counters(1, 6), 1, 2, backend="thread") as pool:
        ids = [1] + [0] * 9
        episode, *_ = collect(
            pool,
            policy,
            episode_seeds=range(10),
            episode_env_ids=ids,
            memory=[first] * 2,
            extras=True,
        )
    assert np.asarray(episode.extras["new"][-1]).tolist() == last


def test_no_extra_becomes_text_or_loses_bytes():
    extras = {
        "mixed": [0, "a"],
        "pairs": [[("to", -0.5)]] * 2,
        "bytes": [b"\1\0"] * 2,
        "ids": [[], [3]],
    }
    steps = rollout(SyncVectorEnv(counters(2)), lambda _: ([1, 1], extras), 2, extras=True).extras
    assert (steps["mixed"][0].tolist(), steps["bytes"][1, 0]) == ([0, "a"], b"\1\0")
    assert steps["pairs"][0, 0].tolist() == [["to", -0.5]]
    assert np.concatenate(steps["ids"][0]).dtype.kind == "i"


def test_a_lost_inner_env_keeps_its_keys():
    inner = functools.partial(SyncVectorEnv, one_faulty(toy_envs.throw(KeyError), count=1, at=0))
    with vecenv.ConcatVectorEnv([inner], 1, on_failure="restart") as envs:
        envs.reset()
        envs.step([9])
        steps = rollout(
            envs, lambda _, infos: ([1], {"given": infos["_start"]}), 2, inputs="infos", extras=True
        )
    assert steps.extras["given"].tolist() == [[False], [True]]
