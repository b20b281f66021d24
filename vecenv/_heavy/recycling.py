"""`recycle_after`: restarting an env's process, as planned, between two of its episodes.

A reset that is due to be recycled never reaches the old env. It raises `RecycleDue`, and from there
the steps are those of any restart, which is why all ways of stepping and resetting work:

1. The old worker's step or reset fails with `RecycleDue`, and the `Recycler` sends it `Retire`.
2. That worker closes its env and replies with `Retired`, and the `Recycler` has it replaced.
3. The new worker gets `Open`, `Rebuild` and `CarryOver`, and then the rest of that step or reset.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import multiprocessing.util
import sys
import threading
import time
from collections.abc import Awaitable
from typing import Any, NamedTuple

import psutil

from vecenv._engine import Dialect, Keywords, Plan
from vecenv._engine.hooks import EnvHook
from vecenv._engine.host import CLOSING
from vecenv._engine.messages import QUIET, FeatureRequest, Open, Reply, Request, Reset
from vecenv._engine.normalisers import finite_statistics
from vecenv._engine.pool.calls import Lane, Order
from vecenv._engine.pool.core import Core
from vecenv._engine.pool.recovery import Recovery, logger
from vecenv._engine.pool.shutdown import CLOSE_GRACE
from vecenv._engine.pool.supervisor import Decision
from vecenv._engine.shard.episodes import STEP
from vecenv._engine.shard.member import Adapter, Member

_SECONDS_TO_END = 5.0
"""As after `close`, an env's threads and children may end by themselves, as an encoder does."""


# In the worker


class Handover(NamedTuple):
    """What an env that is recycled leaves to its successor, beside what any restart keeps."""

    last_step: Any
    """Under same-step autoreset, the result of the step that the successor must complete."""
    next_reset: Keywords
    statistics: Any


class RecycleDue(Exception):
    """Raised in place of a reset. Its argument is the `Handover`."""


class Retired(Exception):
    """A worker's last reply. It has the env's error in `close` or None, and the hooks to go on."""


class _CountedEnv:
    """Stands between the shard and an env, and counts the episodes in which the env has stepped."""

    member: Member

    def __init__(self, limit: int, adapter: Adapter | None, env: Any) -> None:
        self._limit, self._env = limit, adapter(env) if adapter else env
        self.episodes, self.is_in_episode = 0, False
        self._last_step: Any = None
        self.step_to_repeat: Any = None
        """The old env's last result, which a new env returns once to reach the same autoreset."""
        self.first_seed: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        if self.step_to_repeat:
            result, self.step_to_repeat = self.step_to_repeat, None
            return result
        if not self.is_in_episode:
            self.episodes, self.is_in_episode = self.episodes + 1, True
        result = self._env.step(action)
        if inspect.isawaitable(result):
            return self._await_step(result)
        self._last_step = result
        return result

    async def _await_step(self, result: Awaitable[Any]) -> Any:
        self._last_step = await result
        return self._last_step

    def reset(self, **keywords: Any) -> Any:
        if self.episodes >= self._limit:
            raise RecycleDue(self._handover())
        if self.first_seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.first_seed
        self.is_in_episode, self.first_seed = False, None
        self.step_to_repeat = None  # If one is left, an interrupt or a timeout has abandoned it.
        return self._env.reset(**keywords)

    def _handover(self) -> Handover:
        member = self.member
        buffers, row = member.output.buffers, member.rows[0]
        # Each request clears the flags, so they are set only if this one has ended the episode.
        has_just_ended = buffers.terminated[row] or buffers.truncated[row]
        last_step = self._last_step if has_just_ended else None
        return Handover(last_step, member.next_reset, finite_statistics(member.normalisers))


class _CountedMember(Member):
    """Its count is part of a saved state, so that a resumed run recycles at the same episodes."""

    def __init__(self, env: Any, adapter: Adapter | None, number: int) -> None:
        super().__init__(env, adapter, number)
        self.api.member = self

    def own_state(self) -> dict[str, Any]:
        return {"episodes": self.api.episodes, "is_in_episode": self.api.is_in_episode}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.api.episodes = state.get("episodes", 0)
        self.api.is_in_episode = state.get("is_in_episode", False)
        self.api.step_to_repeat = self.api.first_seed = None


def with_episode_count(dialect: Dialect, limit: int) -> Dialect:
    adapter = functools.partial(_CountedEnv, limit, dialect.adapter)
    return dialect._replace(kind=_CountedMember, adapter=adapter)


class Retire(FeatureRequest):
    """Close the env and end its children. The worker does the waiting, so the caller need not."""

    name = "close"

    def run(self, shard: Any, unfinished: Any) -> Reply:
        problem = next(map(repr, shard.envs.close().failures.values()), None)
        shard.envs.drop_envs()
        hooks = [each for hook in shard.episodes.hooks.added if (each := hook.successor())]
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())
        _flush_queues()
        children = psutil.Process().children(recursive=True)
        for child in psutil.wait_procs(children, max(0.0, deadline - time.monotonic()))[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        for stream in filter(None, (sys.stdout, sys.stderr)):  # This worker is about to be killed.
            stream.flush()
        # If the vector env is closed just now, this worker's exit must not count as a fault.
        shard.host.board[CLOSING] = 0
        return Reply(failures={None: Retired(problem, hooks)})


def _flush_queues() -> None:
    """Do what `multiprocessing` does as a process exits, which it offers under no public name.

    A worker that was killed while it wrote to a `Queue` would leave that locked for every process.
    """
    run_finalizers = multiprocessing.util._run_finalizers  # type: ignore[attr-defined]
    thread = threading.Thread(target=run_finalizers, daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_END)  # It would wait for ever if nobody reads the queue.


@dataclasses.dataclass(kw_only=True)
class CarryOver(FeatureRequest):
    """Prepare a rebuilt env to go on with the step or reset that its predecessor has left."""

    handover: Handover
    hooks: list[EnvHook]
    seed: int
    name = "restart"

    def run(self, shard: Any, unfinished: Any) -> Reply:
        (member,) = shard.episodes.members
        member.next_reset = {**member.next_reset, **self.handover.next_reset}
        member.api.first_seed = self.seed
        if self.handover.last_step:
            member.api.step_to_repeat = self.handover.last_step
            shard.episodes.upcoming[0] = STEP
        for hook in self.hooks:
            shard.episodes.hooks.add(hook)
            hook.after_envs()
        return QUIET


# In the caller


class Recycler:
    """The supervisor's `RestartPlanner`. Its restarts are neither counted nor logged."""

    def __init__(self, plan: Plan, recovery: Recovery) -> None:
        self._plan, self._recovery = plan, recovery
        self._handovers: dict[Lane, Handover] = {}
        self._decided: dict[Lane, list[Request]] = {}

    @classmethod
    def install(cls, core: Core) -> None:
        core.supervisor.planner = cls(core.plan, core.recovery)
        core.refusals["rollout"] = (
            "a rollout runs inside the workers, which `recycle_after` ends. Use `step` or "
            "`collect`."
        )

    def judge(self, order: Order, error: BaseException) -> Decision | None:
        lane = order.lane
        if isinstance(error, RecycleDue):
            (handover,) = error.args
            if isinstance(order.request, Reset):
                # With `reports_losses`, this reset is repeated as a step that has no keywords.
                handover = handover._replace(next_reset=order.request.keywords[lane.members[0]])
            self._handovers[lane], self._decided[lane] = handover, [Retire()]
            return Decision(lane.members)
        if not isinstance(order.request, Retire):
            return None
        # The env is replaced anyway, so a `close` that raises, crashes or hangs stops nothing.
        problem, hooks = error.args if isinstance(error, Retired) else (error, [])
        if problem:
            logger.warning("The `close` of env %d failed: %s", lane.members[0], problem)
        self._decided[lane] = self._successor(lane, self._handovers.pop(lane), hooks)
        return Decision(lane.members, replaces_worker=True)

    def _successor(self, lane: Lane, handover: Handover, hooks: list[EnvHook]) -> list[Request]:
        memo = self._recovery.memos[lane.members[0]]
        memo.statistics = handover.statistics or memo.statistics
        rebuild = self._recovery.rebuild_request(
            lane.members, self._plan.rows_of(lane.members), None
        )
        rebuild.is_planned = True
        carry_over = CarryOver(handover=handover, hooks=hooks, seed=rebuild.seeds[0])
        return [Open(plan=self._plan), rebuild, carry_over]

    def repairs(self, lane: Lane) -> list[Request] | None:
        return self._decided.pop(lane, None)

    def allowance(self, order: Order) -> float | None:
        return CLOSE_GRACE + 2 * _SECONDS_TO_END if isinstance(order.request, Retire) else None
