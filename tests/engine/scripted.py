"""Workers in memory that do as they are told, under a clock that only waits advance."""

import functools

from gymnasium.vector import AutoresetMode

from vecenv._data.buffers import PrivateMemory
from vecenv._data.layout import Layout
from vecenv._engine import Backend, Config, Plan, Pool
from vecenv._engine.host import Host, ProcessState, new_board
from vecenv._engine.messages import QUIET
from vecenv._engine.workers.base import Worker
from vecenv.errors import WorkerDiedError

DIE, HANG = "die", "hang"


class ScriptedWorker(Worker):
    def __init__(self, backend, index, shard):
        self.backend, self.index, self.shard, self.board = backend, index, shard, shard.host.board
        self.request, self.reply, self.due, self.is_dead = None, QUIET, 0.0, False

    @property
    def busy(self):
        return self.reply is not None or self.request is not None

    def send(self, request):
        assert not self.busy, "a worker takes one request at a time"
        name = type(request).__name__
        self.backend.log.append((self.index, name))
        cues = self.backend.script.get((self.index, name))
        cue = cues.pop(0) if cues else 0
        self.request, self.is_dead = request, self.is_dead or cue == DIE
        self.due = float("inf") if cue in (DIE, HANG) else self.backend.now + cue

    def receive(self, timeout):
        if self.request and not self.is_dead:
            self.backend.sleep(min(timeout, self.due - self.backend.now))
            if self.backend.now >= self.due:
                self.request, self.reply = None, self.shard.handle(self.request)
        reply, self.reply = self.reply, None
        return reply

    def failure(self, env_ids):
        return WorkerDiedError(env_ids, -9) if self.is_dead else None


class ScriptedBackend(Backend):
    """`script[worker, request name]` lists what happens each time: a delay, DIE or HANG."""

    isolates = False

    def __init__(self):
        self.memory, self.workers = PrivateMemory(), {}
        self.script, self.log, self.now, self.starts = {}, [], 0.0, 0
        self.interrupt_at = float("inf")

    @functools.cached_property
    def commons(self):
        return ProcessState()

    def clock(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(0.0, seconds)
        if self.now >= self.interrupt_at:
            self.interrupt_at = float("inf")
            raise KeyboardInterrupt

    def prepare(self, num_members, num_workers):
        return num_workers or num_members

    def start(self, index, shard):
        shard.settle_in(Host(new_board(), self.memory, isolated=False, process=self.commons))
        self.starts += 1
        self.workers[index] = ScriptedWorker(self, index, shard)
        return self.workers[index]

    def wait(self, workers, timeout):
        workers = list(workers)
        if not any(worker.reply for worker in workers):
            self.sleep(min(timeout, min(worker.due for worker in workers) - self.now))
        return workers


def scripted_pool(env_fns, **config):
    """A pool that has been reset, and its backend."""

    def plan(envs):
        layouts = Layout(envs[0].observation_space), Layout(envs[0].action_space)
        return Plan(*layouts, AutoresetMode.NEXT_STEP)

    backend = ScriptedBackend()
    pool = Pool("Scripted", env_fns, backend, plan, Config(**config))
    pool.lockstep.reset({member: {} for member in range(len(env_fns))})
    backend.log.clear()
    return pool, backend
