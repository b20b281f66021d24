"""Workers get all that the policy reads as the caller has it now, and nothing else."""

import enum
import functools
import os
import textwrap

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support import run_script
from tests.toy_envs import Counter, counters
from vecenv import rollout


def _write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


_HELPERS = """
    level = 0

    class DataSet:
        def __reduce__(self):
            print("sent the data set")
            return int, ()

    data = DataSet()

    def greedy(rows):
        return [level] * len(rows)
"""


def test_only_the_attributes_that_the_code_names_are_sent(tmp_path):
    agent = """
        import tools.helpers
        from tools import helpers

        def act(rows):
            return helpers.greedy(rows)

        class Agent:
            def __call__(self, rows):
                return tools.helpers.greedy(rows)
    """
    _write(tmp_path, {"tools/__init__.py": "", "tools/helpers.py": _HELPERS, "agent.py": agent})
    body = """
        import types
        import agent, tools.helpers
        from tools import helpers

        def late(rows):
            from tools import helpers as own
            return own.greedy(rows)

        holder, name = types.SimpleNamespace(module=helpers), "greedy"
        with vecenv.AsyncVectorEnv(counters(1, length=99)) as envs:
            for policy in [
                lambda rows: helpers.greedy(rows),
                lambda rows: tools.helpers.greedy(rows),
                late,
                agent.act,
                agent.Agent(),
                lambda rows: getattr(helpers, name)(rows),
                lambda rows: holder.module.greedy(rows),
            ]:
                helpers.level += 1
                print(vecenv.rollout(envs, policy, 1).actions.item())
    """
    result = run_script(tmp_path, body)
    expected = [*"12345", "sent the data set", "6", "sent the data set", "7"]
    assert result.stdout.splitlines() == expected, result.stderr


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_an_installed_project_counts_if_it_defines_the_policy_or_the_envs(tmp_path, context):
    module = """
        import threading
        from tests.toy_envs import Counter

        level = 0
        settings = {"handle": threading.Lock(), "sign": 1}  # The worker has to use its own.

        def act(rows):
            return [level * settings["sign"]] * len(rows)

        class Agent:
            def act(self, rows):
                return act(rows)

        class Env(Counter):
            pass
    """
    _write(tmp_path, {f"site-packages/{name}/__init__.py": module for name in ("agents", "tasks")})
    body = f"""
        sys.path.insert(0, {str(tmp_path / "site-packages")!r})
        import functools, agents, tasks

        with vecenv.AsyncVectorEnv([lambda: tasks.Env(length=99)], context={context!r}) as envs:
            for policy in [
                agents.act,
                functools.partial(agents.Agent().act),
                lambda rows: tasks.act(rows),
            ]:
                agents.level = tasks.level = tasks.level + 1
                print(vecenv.rollout(envs, policy, 1).actions.item())
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "1\n2\n3\n", result.stderr


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_policy_and_the_envs_have_the_same_classes_of_the_script(tmp_path, context):
    body = f"""
        import dataclasses, enum

        @dataclasses.dataclass
        class Hint:
            action: int

        class Kind(enum.Enum):
            EASY, HARD = 1, 2

        def policy(rows, infos):
            hint, kind = infos["hint"][0], infos["kind"][0]
            return [hint.action if hint == Hint(3) and kind is Kind.HARD else 0]

        env_fns = [lambda: Fixed(dict(hint=Hint(3), kind=Kind.HARD))]
        with vecenv.AsyncVectorEnv(env_fns, context={context!r}) as envs:
            envs.reset()
            for _ in range(2):
                steps = vecenv.rollout(envs, policy, 1, inputs=["infos"])
                print(steps.actions.item(), type(steps.infos[0]["hint"][0]) is Hint)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "3 True\n3 True\n", result.stderr


_LEVELS = {"a": 0}


@functools.lru_cache(maxsize=8)
def _config(name, scale=1):
    return {"level": 0}


@functools.cache
def _level(name):
    return _LEVELS[name]


class Configured:
    @staticmethod
    @functools.cache
    def config(name):
        return {"level": 0}

    @functools.cache  # noqa: B019
    def own_config(self):
        return {"level": 0}

    def by_static_method(self, rows):
        return [self.config("a")["level"]] * len(rows)

    def by_method(self, rows):
        return [self.own_config()["level"]] * len(rows)


def _by_config(rows):
    return [_config("a")["level"] * _config("b", scale=2)["level"]] * len(rows)


def _by_level(rows):
    return [_level("a")] * len(rows)


def test_a_cached_result_that_the_caller_has_edited_is_current(workers):
    envs, local_config = workers(counters(2, length=99)), functools.cache(lambda name: [0])
    _config("b", scale=2)["level"] = 1
    for level in (1, 2):
        _config("a")["level"] = Configured.config("a")["level"] = local_config("a")[0] = level
        for policy in (
            _by_config,
            Configured().by_static_method,
            lambda rows: local_config("a") * len(rows),
        ):
            assert (rollout(envs, policy, 2).actions == level).all()
    assert envs.step([0, 0])[0][:, 2].tolist() == [13, 13]


@pytest.mark.parametrize("is_filled_again", [False, True])
def test_a_cache_that_the_caller_has_cleared_is_cleared_in_the_workers(
    workers, is_filled_again, monkeypatch
):
    envs = workers(counters(2, length=99))
    for level in (1, 2):
        monkeypatch.setitem(_LEVELS, "a", level)
        _level.cache_clear()
        if is_filled_again:
            _level("a")
        assert (rollout(envs, _by_level, 2).actions == level).all()


def test_a_cached_result_that_cannot_be_sent_is_refused_with_a_way_on(workers):
    envs, agent = workers(counters(2, length=99)), Configured()
    agent.own_config()["level"] = 1
    with pytest.raises(ValueError, match=r"`own_config.cache_clear\(\)`"):
        rollout(envs, agent.by_method, 2)
    Configured.own_config.cache_clear()
    assert not rollout(envs, agent.by_method, 2).actions.any()

    by_step = functools.cache(lambda step: [step])
    by_step(0)
    with pytest.raises(ValueError, match="Keep that object in a variable"):
        rollout(envs, lambda rows: by_step(int(rows[0, 2])) * len(rows), 2)
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])


def test_a_cached_number_is_the_callers_and_is_not_computed_anew(workers):
    levels = {"a": 1}
    level = functools.cache(lambda name: levels[name])
    level("a")
    levels["a"] = 2
    steps = rollout(workers(counters(2, length=99)), lambda rows: [level("a")] * len(rows), 2)
    assert (steps.actions == 1).all()


def test_cached_numbers_for_ever_new_arguments_are_computed_in_the_workers(workers):
    envs, successor = workers(counters(1, length=99)), functools.cache(lambda step: step + 1)
    successor(0)

    def policy(rows):
        return [sum(successor(int(rows[0, 2]) + k) - k for k in range(20)) // 20]

    assert rollout(envs, policy, 3).actions[:, 0].tolist() == [1, 2, 3]


def test_a_cached_function_that_holds_a_resource_is_made_in_each_worker(workers):
    @functools.cache
    def predictor(name):
        session = (level for level in [2] * 9)  # A generator cannot be pickled.
        return lambda rows: [next(session)] * len(rows)

    predictor("a")
    steps = rollout(workers(counters(2, length=99)), lambda rows: predictor("a")(rows), 2)
    assert (steps.actions == 2).all()


def test_a_policys_own_except_does_not_hide_that_a_cached_result_is_needed(workers):
    def policy(rows):
        try:
            return config("a") * len(rows)
        except Exception:
            return [0] * len(rows)

    config = functools.cache(lambda name: [0])
    config("a")[0] = 2
    assert (rollout(workers(counters(2, length=99)), policy, 2).actions == 2).all()


def test_a_policy_that_changes_a_cached_object_is_refused(workers):
    def policy(rows):
        counts("calls")[0] += 1
        return [0] * len(rows)

    counts = functools.cache(lambda name: [0])
    counts("calls")
    with pytest.raises(ValueError, match=r"changes `policy\.counts"):
        rollout(workers(counters(2)), policy, 2)


@functools.lru_cache(maxsize=1)
def _load(path):
    with open(path, "a") as file:
        file.write("x")
    return [0]


@pytest.mark.parametrize("is_importable", [False, True])
def test_a_worker_loads_a_cached_model_once_until_the_caller_clears_the_cache(
    workers, tmp_path, is_importable
):
    envs, log = workers(counters(1, length=99), num_workers=1), tmp_path / "loads"
    load = _load if is_importable else functools.cache(lambda path: _load.__wrapped__(path))
    for loads in ("x", "xx"):
        for _ in range(3):
            rollout(envs, lambda rows: load(str(log)), 2)
        assert log.read_text() == loads
        load.cache_clear()


@pytest.mark.peers
def test_a_cached_result_is_looked_up_by_a_device_and_a_dtype(workers):
    import torch

    levels = functools.cache(lambda device, dtype: torch.zeros(1, device=device, dtype=dtype))
    levels(torch.device("cpu"), torch.int64)[0] = 2

    def policy(rows):
        return levels(torch.device("cpu"), torch.int64).repeat(len(rows))

    assert (rollout(workers(counters(2)), policy, 2).actions == 2).all()


def test_a_cached_result_that_cannot_be_pickled_is_refused_with_a_way_on(workers):
    envs, session = workers(counters(2)), functools.cache(lambda: (0 for _ in range(9)))

    def policy(rows):
        return [0 if session() else 1] * len(rows)

    session()
    with pytest.raises(vecenv.errors.WorkerError, match=r"cache_clear\(\)"):
        rollout(envs, policy, 2)
    session.cache_clear()
    assert not rollout(envs, policy, 2).actions.any()


def _plus(levels):
    def decorate(function):
        @functools.wraps(function)
        def decorated(*arguments):
            return np.add(function(*arguments), levels["a"])

        return decorated

    return decorate


@_plus({"a": 0})
@_plus(_LEVELS)
def _by_decorator(rows):
    return [0] * len(rows)


class Decorated:
    @_plus(_LEVELS)
    def __call__(self, rows):
        return [0] * len(rows)


@functools.singledispatch
def _by_type(rows):
    raise NotImplementedError


@_by_type.register(np.ndarray)
def _for_arrays(rows):
    return [_LEVELS["a"]] * len(rows)


@pytest.mark.parametrize("policy", [_by_decorator, Decorated(), _by_type])
def test_what_a_decorator_holds_is_current(workers, policy, monkeypatch):
    envs = workers(counters(2, length=99))
    for level in (1, 2):
        monkeypatch.setitem(_LEVELS, "a", level)
        assert (rollout(envs, policy, 2).actions == level).all()


def _by_environ(rows):
    return [int(os.environ.get("VECENV_TEST_LEVEL", 0))] * len(rows)


def _by_getenv(rows):
    from os import getenv

    return [int(getenv("VECENV_TEST_LEVEL", 0))] * len(rows)


def _by_expandvars(rows):
    level = os.path.expandvars("$VECENV_TEST_LEVEL")
    return [int(level) if level.isdigit() else 0] * len(rows)


class ReadsEnviron(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"level": os.environ.get("VECENV_TEST_LEVEL", "")}


def test_environment_variables_are_current_for_the_policy_alone(workers, monkeypatch):
    monkeypatch.setenv("VECENV_TEST_LEVEL", "9")
    envs, held = workers([lambda: ReadsEnviron(length=99)] * 2), os.environ
    own = envs.step([0, 0])[4]["level"].tolist()
    policies = _by_environ, _by_getenv, lambda r: [int(held.get("VECENV_TEST_LEVEL", 0))] * len(r)
    if workers.name != "ray":  # There, a variable is sent only if a text is exactly its name.
        policies += (_by_expandvars,)
    for level in (1, 2, 0):
        monkeypatch.setenv("VECENV_TEST_LEVEL", str(level))
        if not level and workers.name != "ray":
            monkeypatch.delenv("VECENV_TEST_LEVEL")
        for policy in policies:
            steps = rollout(envs, policy, 2)
            assert (steps.actions == level).all() and steps.infos[1]["level"].tolist() == own


def test_a_worker_keeps_the_variables_of_worker_environ(monkeypatch):
    monkeypatch.setenv("VECENV_TEST_LEVEL", "9")
    own = lambda worker: {"VECENV_TEST_LEVEL": "4"}  # noqa: E731
    with vecenv.AsyncVectorEnv(counters(1), worker_environ=own) as envs:
        policy = lambda rows: [int(os.environ["VECENV_TEST_LEVEL"])]  # noqa: E731
        assert rollout(envs, policy, 1).actions.item() == 4


def test_a_change_in_a_large_table_is_refused(workers):
    def policy(rows):
        visits[0] += 1
        return np.zeros(len(rows), int)

    visits = dict.fromkeys(range(50_000), 0)
    with pytest.raises(ValueError, match=r"changes `policy\.visits"):
        rollout(workers(counters(2)), policy, 2)


def test_a_policy_of_the_script_may_have_a_cached_property(workers):
    class Agent:
        @functools.cached_property
        def level(self):
            return 2

        def __call__(self, rows):
            return [self.level] * len(rows)

    assert (rollout(workers(counters(2)), Agent(), 2).actions == 2).all()


@pytest.mark.peers
def test_sparse_and_lazy_tensors_reach_the_envs_and_the_policy(workers):
    import torch

    envs, table = workers(counters(1)), torch.full((1, 1), 2.0).to_sparse_csr()
    envs.set_attr("table", table)
    envs.set_attr("layers", {"head": torch.nn.LazyLinear(3)})
    assert envs.get_attr("table")[0].to_dense() == 2
    assert envs.get_attr("layers")[0]["head"].out_features == 3
    assert rollout(envs, lambda rows: table.to_dense()[0].long(), 1).actions.item() == 2


class Scheduled:
    @staticmethod
    def level():
        return 0

    def __call__(self, rows):
        return [self.level()] * len(rows)


def _two():
    return 2


class Mode(enum.Enum):
    GREEDY = 1

    def act(self, rows):
        return [_LEVELS["a"]] * len(rows)


def test_a_function_that_is_assigned_to_a_class_is_current(workers, monkeypatch):
    envs = workers(counters(2, length=99))
    for level, function in [(1, lambda: 1), (2, _two)]:
        monkeypatch.setattr(Scheduled, "level", staticmethod(function))
        assert (rollout(envs, Scheduled(), 2).actions == level).all()


def test_what_the_method_of_an_enum_reads_is_current(workers, monkeypatch):
    envs = workers(counters(2, length=99))
    monkeypatch.setitem(_LEVELS, "a", 1)
    assert (rollout(envs, Mode.GREEDY.act, 2).actions == 1).all()


@pytest.mark.parametrize("policy", ["lambda rows: act(rows)", "agent"])
def test_a_worker_frees_the_policies_of_earlier_rollouts(tmp_path, policy):
    body = f"""
        import functools, gc, numpy as np

        class Agent:
            def __init__(self):
                self.weights = np.zeros(1 << 20)

            @functools.cache
            def level(self):
                return 0

            def __call__(self, rows):
                return [self.level()]

        def act(rows):
            return [0 * len(agent.weights)] if len(rows) else act(rows)

        def count_agents():
            return sum(type(each).__name__ == "Agent" for each in gc.get_objects())

        agent = Agent()
        with vecenv.AsyncVectorEnv(counters(1, length=99), context="fork") as envs:
            envs.call("run", gc.disable)  # In a long run, a full collection is rare.
            for _ in range(20):
                vecenv.rollout(envs, {policy}, 1)
            print(*envs.call("run", count_agents))
    """
    result = run_script(tmp_path, body)
    assert result.stdout and int(result.stdout) < 10, result.stderr
