"""A long run under random kills, hangs and interrupts, in which every row is checked."""

import argparse
import collections
import faulthandler
import functools
import gc
import logging
import os
import random
import signal
import threading
import time

import gymnasium
import numpy as np
import psutil

import vecenv
from benchmarks.harness import show

NUM_ENVS, NUM_WORKERS, STEP_TIMEOUT = 16, 4, 0.25
INDICES = np.arange(NUM_ENVS)
LENGTHS = 20 + INDICES
HANG = 1000
FIRST_READY = {"cls": vecenv.AsyncPool, "batch_size": 6}


def encode(index, step, action):
    return (index * 1000 + step) * 1000 + action


class Witness(gymnasium.Env):
    """Its observation, reward and info all encode its index, its step and the action."""

    def __init__(self, index):
        # Wide, so that a kill can land in the middle of a row.
        self.observation_space = gymnasium.spaces.Box(0, 2**40, (512,), np.int64)
        self.action_space = gymnasium.spaces.Discrete(HANG + 1)
        self._index = index

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return np.full(512, encode(self._index, 0, 0)), {}

    def step(self, action):
        if action == HANG:
            time.sleep(600)
        self._step += 1
        code = int(encode(self._index, self._step, action))
        info = {"code": code, "is_even": np.int64(code) % 2 == 0, "text": str(code)}
        info |= {"parts": {"step": self._step}, "pair": np.full(2, code), "loose": [code]}
        return np.full(512, code), float(code), self._step >= LENGTHS[self._index], False, info


def check_infos(infos, codes, acted):
    """Only the rows that have taken an action have an info."""
    assert (infos.get("_code", False) == acted).all()
    if acted.any():
        own = codes[acted]
        assert (infos["code"] == codes * acted).all()
        assert (infos["pair"] == (codes * acted)[:, None]).all()
        assert (infos["parts"]["step"][acted] == own // 1000 % 1000).all()
        assert infos["is_even"][acted].tolist() == (own % 2 == 0).tolist()
        assert infos["text"][acted].tolist() == [str(code) for code in own]
        assert infos["loose"][acted].tolist() == own[:, None].tolist()


def build(cls=vecenv.AsyncVectorEnv, **options):
    env_fns = [functools.partial(Witness, index) for index in INDICES]
    restart = {"on_failure": "restart", "step_timeout": STEP_TIMEOUT, "max_restarts": None}
    return cls(env_fns, num_workers=NUM_WORKERS, **restart, **options)


class Checked:
    """Steps a vector env, and asserts that each row is exactly what it must be."""

    def __init__(self, envs, seed):
        self.envs, self.env_steps, self.longest_step = envs, 0, 0.0
        self._actions = np.random.default_rng(seed)
        self.reset()

    def reset(self):
        self._steps, self._ended = np.zeros(NUM_ENVS, int), np.zeros(NUM_ENVS, bool)
        self._codes = encode(INDICES, 0, 0)
        assert (self.envs.reset()[0] == self._codes[:, None]).all()

    def step(self, hang=False):
        """Returns whether an env was restarted."""
        actions = self._actions.integers(HANG, size=NUM_ENVS)
        if hang:
            actions[self._actions.integers(NUM_ENVS)] = HANG
        start = time.monotonic()
        observations, rewards, terminated, truncated, infos = self.envs.step(actions)
        self.longest_step = max(self.longest_step, time.monotonic() - start)

        lost = infos.get("restarted", np.zeros(NUM_ENVS, bool))
        acted, done = ~self._ended & ~lost, terminated | truncated
        self._steps = (self._steps + 1) * acted
        self._codes = np.where(lost, self._codes, encode(INDICES, self._steps, actions * acted))
        assert (terminated == (self._steps >= LENGTHS)).all() and (truncated == lost).all()
        played, is_final = observations.copy(), infos.get("_final_obs", False) & done
        check_infos(infos, self._codes, acted & ~is_final)
        if "final_obs" in infos:
            played[done] = np.stack(infos["final_obs"][done])
            check_infos(infos["final_info"], self._codes, acted & is_final)
        assert (played == self._codes[:, None]).all()
        assert (rewards == self._codes * acted).all()
        if self.envs.autoreset_mode is vecenv.AutoresetMode.NEXT_STEP:
            self._ended = done
        elif done.any():
            if self.envs.autoreset_mode is vecenv.AutoresetMode.DISABLED:
                observations, _ = self.envs.reset(options={"reset_mask": done})
            self._steps[done], self._codes[done] = 0, encode(INDICES, 0, 0)[done]
            assert (observations == self._codes[:, None]).all()
        self.env_steps += NUM_ENVS
        return lost.any()


class CheckedPool:
    """The same for an `AsyncPool`, whose batches hold any envs in any order."""

    def __init__(self, envs, seed):
        self.envs, self.env_steps, self.longest_step = envs, 0, 0.0
        self._random = np.random.default_rng(seed)
        self.reset()

    def reset(self):
        self._steps, self._actions = np.zeros(NUM_ENVS, int), np.zeros(NUM_ENVS, int)
        self._codes, self._ended = encode(INDICES, 0, 0), np.ones(NUM_ENVS, bool)
        self.envs.async_reset()

    def step(self, hang=False):
        start = time.monotonic()
        observations, rewards, terminated, truncated, infos = self.envs.recv()
        self.longest_step = max(self.longest_step, time.monotonic() - start)

        ids = infos["env_id"]
        lost = infos.get("restarted", np.zeros(len(ids), bool))
        acted = ~self._ended[ids] & ~lost
        self._steps[ids] = steps = (self._steps[ids] + 1) * acted
        codes = np.where(lost, self._codes[ids], encode(ids, steps, self._actions[ids] * acted))
        assert (terminated == (steps >= LENGTHS[ids])).all() and (truncated == lost).all()
        assert (observations == codes[:, None]).all()
        assert (rewards == codes * acted).all()
        check_infos(infos, codes, acted)
        self._codes[ids], self._ended[ids] = codes, terminated | truncated

        self._actions[ids] = self._random.integers(HANG, size=len(ids))
        if hang and HANG not in self._actions and not lost.any():
            self._actions[self._random.choice(ids)] = HANG
        self.envs.send(self._actions[ids], ids)
        self.env_steps += len(ids)
        return lost.any()


def step_until_struck(checked, fault, workers):
    # A function, because Python 3.12 and 3.13 let an interrupt in this loop skip a `try` around it.
    # A worker that is lost in a masked reset of all its envs has no episode to report.
    while checked.envs.processes == workers or fault == "interrupt":
        checked.step()


def suffer(checked, fault, chance):
    """Step on while a real signal arrives at a random moment, until it has had its effect."""
    if fault == "hang":
        while not checked.step(hang=True):
            pass
        return
    workers = checked.envs.processes
    worker = chance.choice(workers).pid
    target = {
        "kill": (worker, signal.SIGKILL),
        "freeze": (worker, signal.SIGSTOP),
        "interrupt": (os.getpid(), signal.SIGINT),
    }
    timer = threading.Timer(chance.uniform(0.002, 0.01), os.kill, target[fault])
    gc.disable()  # Python drops an interrupt that lands in a collection's callback or finalizer.
    try:
        timer.start()
        step_until_struck(checked, fault, workers)
    except KeyboardInterrupt:
        checked.reset()
    finally:
        gc.enable()
    timer.join()


def usage():
    """Megabytes (PSS) in all, the most descriptors that one process has, and the processes."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    return round(megabytes, 1), max(process.num_fds() for process in processes), len(processes)


def soak(env_steps, num_faults, seed, **options):
    """Returns the checker, the faults by kind, and `usage()` after each fault."""
    chance, faults, usages = random.Random(seed), collections.Counter(), []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with build(**options) as envs:
        checked = (CheckedPool if isinstance(envs, vecenv.AsyncPool) else Checked)(envs, seed)
        for number in range(1, num_faults + 1):
            fault = chance.choice(["kill", "kill", "hang", "freeze", "interrupt", "interrupt"])
            suffer(checked, fault, chance)
            faults[fault] += 1
            while checked.env_steps < env_steps * number / num_faults:
                checked.step()
            usages.append(usage())
    return checked, faults, usages


def open_and_close(cycles):
    """Returns `usage()` after each cycle."""
    usages = []
    for cycle in range(cycles):
        with build(shared_memory=cycle % 2 == 0) as envs:
            Checked(envs, cycle).step()
        usages.append(usage())
    return usages


def _trend(name, usages):
    samples = [usages[len(usages) * tenth // 10 - 1] for tenth in (1, 5, 10)]
    return name, *(", ".join(map(str, column)) for column in zip(*samples, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    rows = []
    runs = {mode.value: {"autoreset_mode": mode} for mode in vecenv.AutoresetMode}
    runs |= {"NextStep, pipes": {"shared_memory": False}, "AsyncPool": FIRST_READY}
    for name, options in runs.items():
        faulthandler.dump_traceback_later(600, exit=True)  # A hang fails the run.
        checked, faults, usages = soak(1_000_000, 200, seed, **options)
        print(
            f"{name}: {checked.env_steps:,} env steps, no wrong row, "
            f"{dict(faults)}, longest step {checked.longest_step:.2f} s"
        )
        rows.append(_trend(name, usages))
    rows.append(_trend("200 open-and-close cycles", open_and_close(200)))
    show(
        "After a tenth, half and all of each run",
        ("run", "PSS MB", "descriptors", "processes"),
        rows,
    )
