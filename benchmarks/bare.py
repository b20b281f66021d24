"""Lock-step with nothing else: no checks, no infos, no fault handling. Linux only.

It shows how much of the gap to the limit belongs to the design on this machine, and not to vecenv.
"""

import mmap
import multiprocessing
import os

import numpy as np

from vecenv.utils import batch_space

_FORK = multiprocessing.get_context("fork")


def _shared(shape, dtype):
    return np.ndarray(shape, dtype, mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize))


def _wait(semaphore):
    for _ in range(1000):
        if semaphore.acquire(False):
            return
        os.sched_yield()
    semaphore.acquire()


class BareLockStep:
    """For envs whose observations and actions are each one array. A worker is pinned per core."""

    def __init__(self, env_fns):
        self.num_envs = count = len(env_fns)
        env = env_fns[0]()
        self.action_space = batch_space(env.action_space, count)
        self._actions = _shared(self.action_space.shape, self.action_space.dtype)
        space = env.observation_space
        env.close()
        self._results = [
            _shared((count, *space.shape), space.dtype),
            *(_shared(count, dtype) for dtype in (float, bool, bool)),
        ]
        cores = sorted(os.sched_getaffinity(0))
        self._signals = [(_FORK.Semaphore(0), _FORK.Semaphore(0)) for _ in cores]
        shares = np.array_split(range(count), len(cores))
        self._workers = [
            _FORK.Process(target=self._serve, args=(env_fns, *arguments), daemon=True)
            for arguments in zip(cores, shares, self._signals, strict=True)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, env_fns, core, rows, signals):
        os.sched_setaffinity(0, [core])
        envs = {row: env_fns[row]() for row in rows.tolist()}
        ended = dict.fromkeys(envs, True)
        (request, reply), actions = signals, self._actions
        observations, rewards, terminated, truncated = self._results
        while True:
            _wait(request)
            for row, env in envs.items():
                if ended[row]:
                    result = env.reset()[0], 0.0, False, False, None
                else:
                    result = env.step(actions[row])
                observations[row], rewards[row], terminated[row], truncated[row], _ = result
                ended[row] = result[2] or result[3]
            reply.release()

    def reset(self, seed):
        """The first step resets."""

    def step(self, actions):
        self._actions[...] = actions
        for request, _ in self._signals:
            request.release()
        for _, reply in self._signals:
            _wait(reply)
        return [result.copy() for result in self._results]

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
