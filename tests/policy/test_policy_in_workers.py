"""The workers run the policy as the caller has it now, and refuse one that changes itself."""

import collections
import dataclasses
import functools
import itertools
import textwrap

import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecenv
from tests.support import run_script
from tests.toy_envs import counters
from vecenv import rollout

_FILES = {
    "config.py": """
        import enum, logging, threading

        class Mood(enum.Enum):
            CALM, WILD = 1, 2

        epsilon, mood, table = 0, Mood.CALM, {"bonus": 0}
        lock, log = threading.Lock(), logging.getLogger("config")
        lines = (line for line in "ab")
    """,
    "agent.py": """
        import dataclasses, functools, logging, threading
        import numpy as np
        import config
        from config import Mood, table
        from tests.toy_envs import Counter

        weights, lock, log = np.zeros(1, int), threading.Lock(), logging.getLogger("agent")
        calls = 0

        def full(rows, value):
            return np.full(len(rows), value)

        def act(rows):
            with lock:
                log.debug("acting")
                return full(rows, weights[0])

        def by_helper(rows):
            return act(rows)

        def by_config(rows):
            return full(rows, config.epsilon)

        def by_late_import(rows):
            import config as late
            return full(rows, late.epsilon)

        def by_late_name(rows):
            from config import epsilon
            return full(rows, epsilon)

        def by_table(rows):
            return full(rows, table["bonus"])

        def by_mood(rows):
            return full(rows, [mood is config.mood for mood in Mood].index(True) + 1)

        def in_comprehension(rows):
            return [weights[0] for _ in rows]

        def with_default(rows, own=weights):
            return full(rows, own[0])

        UNSET = object()

        def with_sentinel(rows, *, value=UNSET):
            return full(rows, weights[0] if value is UNSET else 0)

        def with_lock(rows, own=lock):
            with own:
                return full(rows, weights[0])

        def decorator(function):
            @functools.wraps(function)
            def inner(rows):
                return function(rows)
            return inner

        @decorator
        def decorated(rows):
            return full(rows, config.epsilon)

        def counting(rows):
            global calls
            calls += 1
            return full(rows, 1)

        class Base:
            level = 0

        @dataclasses.dataclass
        class Agent(Base):
            offset: int = 0

            def __call__(self, rows):
                assert type(self) is Agent
                return full(rows, self.level + self.offset)

            @property
            def epsilon(self):
                return config.epsilon

            def by_property(self, rows):
                return full(rows, self.epsilon)

            @classmethod
            def by_class(cls, rows):
                return full(rows, cls.level)

            @staticmethod
            def static(rows):
                return full(rows, weights[0])

        class Levels(Counter):
            level = 0

            def step(self, action):
                return *super().step(action)[:4], {"own": Levels.level + config.epsilon}

        def by_env_class(rows):
            return full(rows, Levels.level + config.epsilon // 9)

        @functools.cache
        def get_config():
            return Base()

        def by_cached_config(rows):
            return full(rows, get_config().level)

        def by_own_attribute(rows):
            return full(rows, by_own_attribute.level)

        REGISTRY = {"act": act}

        def by_registry(rows):
            return REGISTRY["act"](rows)
    """,
}
_PROGRAM = """
    import functools
    import agent, config

    class Settings:
        value = 0

        def act(self, rows):
            return agent.full(rows, self.value)

        def by_global(self, rows):
            return agent.full(rows, value)

    def late(rows):
        import config
        return [config.epsilon] * len(rows)

    names = '''act by_helper by_config by_late_import by_late_name by_table by_mood with_default
        with_sentinel with_lock in_comprehension decorated by_env_class by_registry
        by_cached_config by_own_attribute'''.split()
    policies = {name: getattr(agent, name) for name in names} | {
        "instance": agent.Agent(),
        "property": agent.Agent().by_property,
        "classmethod": agent.Agent.by_class,
        "staticmethod": agent.Agent.static,
        "partial": functools.partial(agent.act),
        "lambda on a module": lambda rows: agent.act(rows),
        "lambda on config": lambda rows: agent.full(rows, config.epsilon),
        "class of the script": Settings().act,
        "variable of the script": Settings().by_global,
        "import in the script's function": late,
    }
    value, options = 0, {"context": CONTEXT, "on_failure": "restart", "num_workers": 1}
    with vecenv.AsyncVectorEnv([agent.Levels] * 2, **options) as envs:
        envs.reset()
        for value in (2, 1):
            agent.weights[0] = config.epsilon = config.table["bonus"] = value
            agent.Base.level = agent.Levels.level = Settings.value = value
            config.mood = config.Mood(value)
            agent.get_config().level = agent.by_own_attribute.level = value
            for name, policy in policies.items():
                steps = vecenv.rollout(envs, policy, 3)
                if (steps.actions != value).any():
                    print("stale:", name, value)
                if value == 2 and any(np.any(infos.get("own")) for infos in steps.infos):
                    print("the env noticed:", name)
            envs.processes[0].kill()
        try:
            vecenv.rollout(envs, agent.counting, 1)
        except ValueError as error:
            print(str(error).split("`")[1].split(".")[-1])
"""


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_script_with_its_own_modules(tmp_path, context):
    for name, text in _FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    result = run_script(tmp_path, _PROGRAM.replace("CONTEXT", repr(context)))
    assert result.stdout == "calls\n", result.stdout + result.stderr


def _ones(rows):
    return np.ones(len(rows), int)


@dataclasses.dataclass
class Decays:
    epsilon: float = 1.0
    mode: str = "train"

    def __call__(self, rows):
        self.epsilon *= 0.99 if self.mode == "train" else 1
        return _ones(rows)


class Averages:
    def __init__(self):
        self.mean = np.full(4, 9.0)

    def __call__(self, rows):
        self.mean += 0.1 * (rows.mean(0) - self.mean)
        return _ones(rows)


class CountsInItsClass:
    calls = 0

    def __call__(self, rows):
        CountsInItsClass.calls += 1
        return _ones(rows)


def _closure():
    steps = 0

    def policy(rows):
        nonlocal steps
        steps += 1
        return _ones(rows)

    return policy


def _stacks_frames():
    frames = collections.deque(maxlen=4)
    return lambda rows: frames.append(rows) or _ones(rows)


def _follows_a_schedule():
    schedule = itertools.count()
    return lambda rows: _ones(rows) * min(next(schedule), 1)


_CHANGING = [
    (Decays, "epsilon"),
    (Averages, "mean"),
    (CountsInItsClass, "calls"),
    (_closure, "steps"),
    (_stacks_frames, "frames"),
    (_follows_a_schedule, "schedule"),
]


@pytest.mark.parametrize("wrap", [vector.NormalizeObservation, vector.NormalizeReward])
def test_a_policy_that_changes_itself_is_refused_before_any_step(workers, wrap):
    envs = wrap(workers(counters(3, length=99)))
    envs.reset()
    for make, name in _CHANGING:
        with pytest.raises(ValueError, match=rf"changes `\S*{name}.*`memory=`.*between calls"):
            rollout(envs, make(), 5)
    assert envs.step([1, 1, 1])[4]["t"].tolist() == [1, 1, 1]


def test_a_policy_that_was_accepted_is_refused_once_it_is_set_to_learn(workers):
    envs, policy = workers(counters(2)), Decays(mode="eval")
    rollout(envs, policy, 1)
    policy.mode = "train"
    with pytest.raises(ValueError, match="epsilon"):
        rollout(envs, policy, 1)


class WarmsUp(Decays):
    step = 0

    def __call__(self, rows):
        return _ones(rows) if self.step < 100 else super().__call__(rows)


def test_so_is_one_whose_warm_up_has_ended(workers):
    envs, policy = workers(counters(2)), WarmsUp()
    rollout(envs, policy, 1)
    policy.step = 100
    with pytest.raises(ValueError, match="epsilon"):
        rollout(envs, policy, 1)


class Scales:
    scale = 0

    def __call__(self, rows):
        self.scale = np.maximum(self.scale, np.abs(rows).max(0))
        return _ones(rows)


def test_so_is_one_that_keeps_a_running_maximum():
    with vecenv.make_vec("CartPole-v1", 2, "shared_memory") as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match=r"changes `policy\.scale`"):
            rollout(envs, Scales(), 3)


class DecaysByEpisode:
    epsilon = 1.0

    def __call__(self, rows, starts):
        self.epsilon *= 0.9 ** starts.sum()
        return _ones(rows)


class KeepsAges:
    age = 0

    def __call__(self, rows, starts):
        self.age = np.where(starts, 0, self.age) + 1
        return _ones(rows)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_change_that_depends_on_starts_is_refused_at_any_moment(workers, steps_before):
    envs = workers(counters(2))
    envs.reset()
    for _ in range(steps_before):
        envs.step([1, 1])
    for policy, name in [(DecaysByEpisode(), "epsilon"), (KeepsAges(), "age")]:
        with pytest.raises(ValueError, match=f"changes `policy.{name}`"):
            rollout(envs, policy, 9, inputs=["starts"])


def test_in_the_callers_process_it_may_change_itself():
    rollout(vecenv.SyncVectorEnv(counters(2)), policy := Decays(), 50)
    assert policy.epsilon == pytest.approx(0.99**50)


@functools.cache
def _table(size):
    return np.ones(size, int)


class Caches:
    def __init__(self):
        self.by_size, self.generator = {}, np.random.default_rng(0)

    @functools.cached_property
    def scale(self):
        return 1

    def __call__(self, rows):
        self.noise = self.generator.random() + np.random.random()
        return self.by_size.setdefault(len(rows), _table(len(rows))) * self.scale


def test_caches_and_generators_are_not_refused(workers):
    assert rollout(workers(counters(3, length=9)), Caches(), 4).rewards.sum() == 12


class Remembers:
    def __init__(self, acts_on_it):
        self.acts_on_it, self.previous = acts_on_it, 0

    def __call__(self, observations):
        change, self.previous = observations - self.acts_on_it * self.previous, observations
        return np.clip(change[:, :1], -2, 2)


def test_a_policy_may_keep_its_last_batch_only_if_it_does_not_act_on_it():
    with vecenv.make_vec("Pendulum-v1", 2, "shared_memory") as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match=r"changes `policy\.previous`"):
            vecenv.rollout(envs, Remembers(True), 3)
    with vecenv.make_vec("Pendulum-v1", 2, "shared_memory") as envs:
        envs.reset(seed=0)
        assert len(vecenv.rollout(envs, Remembers(False), 3).rewards) == 3
