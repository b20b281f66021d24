"""Small envs with known behaviour, good and bad."""

import copy
import ctypes
import functools
import multiprocessing
import os
import pathlib
import signal
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes [index, episode, step, last action], in one array that it reuses."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(self, index=0, length=3, delay=0.0):
        self.observation_space = spaces.Box(-1, 1e6, (4,), np.float32)
        self.action_space = spaces.Discrete(10)
        self.index, self.length, self.delay = index, length, delay
        self.state = np.array([index, -1, 0, 0], np.float32)
        self.closes, self.last_options = 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[1:] = self.state[1] + 1, 0, 0
        self.last_options = options
        return self.state, {"start": True}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.state[2:] = self.state[2] + 1, action
        return (
            self.state,
            float(action),
            bool(self.state[2] >= self.length),
            False,
            {"t": int(self.state[2])},
        )

    def render(self):
        return np.full((4, 6, 3), self.index, np.uint8)

    def add(self, a, b=0):
        return self.index + a + b

    def pid(self):
        return os.getpid()

    def run(self, function):
        return function()

    def close(self):
        self.closes += 1


def counters(count, **options):
    return [functools.partial(Counter, index, **options) for index in range(count)]


def uneven_counters(*lengths):
    return [functools.partial(Counter, index, length) for index, length in enumerate(lengths)]


class Sampler(gymnasium.Env):
    """Random observations of any space, random endings, and infos of several kinds."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = (
            spaces.Discrete(2) if action_space is None else copy.deepcopy(action_space)
        )
        self._draws = copy.deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._draws.seed(int(self.np_random.integers(1 << 30)))
        return self._draws.sample(), {"level": int(self.np_random.integers(5))}

    def step(self, action):
        draw = self.np_random.random(4)
        info = {"action": repr(action), "gain": np.float32(draw[0])}
        if draw[3] < 0.4:
            info["stats"] = {"position": draw[:2].copy(), "hit": True}
        return self._draws.sample(), draw[0], draw[1] < 0.2, draw[2] < 0.1, info


class Fixed(gymnasium.Env):
    """Returns what it was given, and keeps the actions that it receives."""

    def __init__(self, info=None, observation=0, space=None, reward=0.0, action_space=None):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.info, self.observation, self.reward = info or {}, observation, reward
        self.received = []

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.received.append(action)
        return self.observation, self.reward, False, False, self.info


def fixed(name, values, **options):
    """One factory for each value of one argument of `Fixed`."""
    return [functools.partial(Fixed, **{name: value}, **options) for value in values]


class Watched(Counter):
    """Changes `world` in place, and reports it through a view."""

    def __init__(self, world, view):
        super().__init__(length=99)
        self.world, self.view = world, view(world)

    def step(self, action):
        self.world += int(action) + 1
        return *super().step(action)[:4], {"seen": float(self.view.sum())}


class Faulty(Counter):
    """Runs `fault` in its constructor, `reset` or `close`, or in a step with action 9."""

    def __init__(self, index, fault, where="step", length=100):
        super().__init__(index, length)
        self.fault, self.where = fault, where
        self._strike("init")

    def _strike(self, where):
        if where == self.where:
            self.fault()

    def reset(self, *, seed=None, options=None):
        if options and options.get("fail"):
            self._strike("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        result = super().step(action)
        if action == 9:
            self._strike("step")
        return result

    def close(self):
        self._strike("close")


def one_faulty(fault, where="step", count=3, at=2):
    """Counters, of which one is `Faulty`. Two workers hold the envs [0, 1] and [2]."""
    env_fns = counters(count, length=100)
    env_fns[at] = functools.partial(Faulty, at, fault, where)
    return env_fns


def throw(make_error):
    return functools.partial(_throw, make_error)


def _throw(make_error):
    raise make_error()


def hang():
    time.sleep(600)


def hang_deaf():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hang()


def hang_with_gil():
    ctypes.PyDLL(None).sleep(600)


def spin_with_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


def nap():
    time.sleep(0.6)


def kill():
    os.kill(os.getpid(), 9)


def crash():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def leave():
    os._exit(3)


def fork_child():
    """The pid of a child that holds every descriptor of this process."""
    return os.fork() or hang()


def start_helper():
    helper = multiprocessing.get_context("fork").Process(target=hang)
    helper.start()
    return helper.pid


def touch(path):
    pathlib.Path(path).touch()


class TwoArguments(Exception):
    """Pickles, but cannot be rebuilt."""

    def __init__(self, code, place):
        super().__init__(f"code {code} at {place}")


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Reformats(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")


class OldEnv:
    """gym's old API, by duck typing alone. It edits its observation in place."""

    def __init__(self, seed, space, length=None):
        self.observation_space = self.action_space = space
        self._length = length or seed + 1
        self._start = np.random.RandomState(seed).randint(0, 100, space.shape).astype(space.dtype)
        self._observation = self._start.copy()

    def reset(self):
        self._observation[...], self._steps = self._start, 0
        return self._observation

    def step(self, action):
        self._observation += np.asarray(action, self._observation.dtype)
        self._steps += 1
        return (
            self._observation,
            self._steps / 3,
            self._steps >= self._length,
            {"steps": self._steps},
        )


class Point(gymnasium.Space):
    """A custom space, of complex numbers. Subclasses get registered in different ways."""

    def sample(self, mask=None, probability=None):
        return complex(*self.np_random.integers(9, size=2))

    def contains(self, x):
        return isinstance(x, complex)

    def __eq__(self, other):
        return type(other) is type(self)


class Skirmish:
    """A PettingZoo parallel game in which agent `i` lasts `lives[i]` turns."""

    metadata = {"name": "skirmish"}
    render_mode = None

    def __init__(self, lives=(1, 2, 4)):
        self.possible_agents = [f"agent_{index}" for index in range(len(lives))]
        self._lives = dict(zip(self.possible_agents, lives, strict=True))
        self._space = spaces.Box(0, 1e6, (3,), np.float32)
        self.unwrapped, self.rng = self, np.random.default_rng(0)

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return spaces.Discrete(5)

    def _observe(self, actions):
        return {
            a: np.array([self.salt, self.turn, action], np.float32) for a, action in actions.items()
        }

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.turn, self.salt = (
            list(self.possible_agents),
            0,
            self.rng.integers(1, 10**6),
        )
        return self._observe(dict.fromkeys(self.agents, 0)), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.turn += 1
        over = {agent: self.turn >= self._lives[agent] for agent in actions}
        self.agents = [agent for agent in actions if not over[agent]]
        died = {agent: over[agent] and bool(self.agents) for agent in actions}
        timed_out = {agent: over[agent] and not self.agents for agent in actions}
        infos = {agent: {"turn": self.turn} for agent in actions}
        return self._observe(actions), dict.fromkeys(actions, 1.0), died, timed_out, infos

    def close(self):
        pass
