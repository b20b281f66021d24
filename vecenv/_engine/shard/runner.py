"""Running one coroutine for each env of a request, and collecting what they raise.

The shard's logic is written once, as coroutines, for plain and async envs alike. For a plain env a
coroutine never suspends, so one `send` runs it to its end with no event loop. For an async env it
stops at the first thing to await, and `finish` awaits all of those together.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Awaitable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any

from vecenv._engine.hooks import OTHER, STEPPING, EnvHooks
from vecenv._engine.host import RUNNING, Host
from vecenv._engine.messages import Failures
from vecenv._interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from vecenv._engine.shard.tasks import EnvTasks, SuspendedCall

EnvCoroutine = Coroutine[Any, Any, None]

# Ctrl-C can land between the making of a coroutine and its start.
warnings.filterwarnings("ignore", r"coroutine '(ShardEnvs|Episodes|Runner)\.\S+' was never awa")


@types.coroutine
def _hand_over(awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Suspends, until the env's task has awaited this and sends its result."""
    return (yield awaitable)


class Runner:
    """One env's exception goes into `failures`, and does not stop the others."""

    def __init__(self, host: Host, members: range) -> None:
        self.hooks, first = EnvHooks(), members.start
        self.failures: Failures = {}
        self.shows_progress = True
        """Whether the board says which env is running. That costs a little time."""
        self._host, self.board, self._first = host, host.board, first
        self._suspended: dict[int, SuspendedCall] = {}
        self._tasks: EnvTasks | None = None

    def forget_request(self) -> None:
        """Drop what an interrupt has left of the last request."""
        for call in self._suspended.values():
            call.discard()
        if self._tasks:
            self._tasks.cancel()
        self.failures, self._suspended = {}, {}
        self.hooks.after_envs()

    def start(self, index: int, coroutine: EnvCoroutine, activity: int = OTHER) -> None:
        if self.shows_progress:
            self.board[RUNNING] = index + 1
        if self.hooks.before:
            self.hooks.before(index, activity)
        self.go_on(index, coroutine)

    def go_on(self, index: int, coroutine: EnvCoroutine) -> None:
        """As `start`, for an env whose turn has begun."""
        try:
            awaitable = coroutine.send(None)
        except StopIteration:
            return
        except BaseException as error:
            self.fail(index, error)
        else:
            from vecenv._engine.shard import tasks  # Only now, as asyncio is slow to import.

            self._tasks = self._tasks or tasks.EnvTasks(self._host.is_callers_thread)
            on_resume = functools.partial(self.hooks.on_resume, index)
            self.hooks.on_suspend(index)
            call = tasks.SuspendedCall(coroutine, awaitable, on_resume)
            self._suspended[self._first + index] = call

    def raise_if_callers(self, error: BaseException) -> None:
        """In the caller's thread, Ctrl-C and its like are no env's failure, and go straight on."""
        if self._host.is_callers_thread:
            if not isinstance(error, Exception):
                raise error
            pass_on_interrupt(error)

    def fail(self, index: int, error: BaseException) -> None:
        self.raise_if_callers(error)
        self.failures[self._first + index] = _as_raised(error)

    async def result(self, value: Any) -> Any:
        """What an env returned, awaited if need be."""
        if inspect.isawaitable(value):
            value = await _hand_over(value)
        self.board[RUNNING] += 0  # Raises in a thread that a restart has replaced.
        return value

    def finish(self, timeout: float | None = None) -> Failures:
        """Wait for the async envs, and cancel those that take longer than `timeout`."""
        self.board[RUNNING] = 0
        if self._suspended and self._tasks:
            self.hooks.before_other_code(STEPPING)
            suspended, self._suspended = self._suspended, {}
            for member, error in self._tasks.run(suspended, timeout).items():
                self.failures[member] = _as_raised(error)
            self.failures = dict(sorted(self.failures.items()))
        if self.hooks.before and (refusal := self.hooks.after_envs()):
            self.failures = {None: refusal, **self.failures}
        failures, self.failures = self.failures, {}
        return failures

    def retire(self, indices: Iterable[int]) -> None:
        """These envs are being replaced, and their successors must not inherit their tasks."""
        if self._tasks:
            self._tasks.retire(self._first + index for index in indices)

    def close(self) -> None:
        if self._tasks:
            tasks, self._tasks = self._tasks, None
            tasks.close()


def _as_raised(error: BaseException) -> BaseException:
    """Python turns a StopIteration that leaves a coroutine into a RuntimeError."""
    is_wrapped = type(error) is RuntimeError and error.args == ("coroutine raised StopIteration",)
    return error.__cause__ or error if is_wrapped else error
