"""The state machine: which call is pending, and which envs may step.

Nothing else assigns its fields. Gymnasium's `AsyncState` says what kind of call is pending, and the
*phase* says how far that call has got.

A call is WORKING from when it first changes something until it returns. So a new call that finds
that phase knows that Ctrl-C, or another signal's exception, cut the last one short. No `except`
clause could promise as much, because it can be interrupted itself.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NoReturn

from gymnasium.vector.async_vector_env import AsyncState

from vecenv._engine.pool.calls import PendingCall
from vecenv._interrupts import pass_on_interrupt
from vecenv.errors import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

__all__ = ["AsyncState", "ErrorClass", "StateMachine"]

# Strings, because hashing an Enum runs Python code, and every step looks up two transitions.
IDLE, WORKING, PENDING, TIMED_OUT = "idle", "working", "pending", "timed out"


class _Transition(dict[str, str]):
    """For one event: the phases in which it may happen, each with the phase that follows."""

    def __missing__(self, phase: str) -> NoReturn:
        raise RuntimeError(f"A fault in vecenv: the pool is {phase}, not {' or '.join(self)}.")


# A call starts.
BEGIN = _Transition({IDLE: WORKING})
# The first half of a call returns, as `step_async` does.
HAND_BACK = _Transition({WORKING: PENDING})
# The caller comes back to wait.
RESUME = _Transition({PENDING: WORKING, TIMED_OUT: WORKING})
# A wait ends early. The caller may wait again, or abandon the call by a reset.
TIME_OUT = _Transition({WORKING: TIMED_OUT})
# The call has ended, well or with an env's error.
FINISH = _Transition({WORKING: IDLE})
# Nobody will come back for the call, so the next one must treat it as interrupted.
GIVE_UP = _Transition({PENDING: WORKING, TIMED_OUT: WORKING})
# All that is under way is dropped.
ABANDON = _Transition(dict.fromkeys((IDLE, WORKING, PENDING, TIMED_OUT), WORKING))

ErrorClass = Callable[[type[Exception]], type[Exception]]
"""Gives the class that a front raises in place of one of Gymnasium's."""
_SECONDS_TO_LEAVE = 0.25


class Cancelled(BaseException):
    """Ends a wait that nobody wants any more. The pool takes it for an interrupt."""


class StateMachine:
    """`owner` is the name of the front, for error messages."""

    def __init__(self, owner: str, num_members: int, error_class: ErrorClass | None = None) -> None:
        self.phase = IDLE
        self.call: PendingCall | None = None
        self.needs_reset: set[int] = set()
        """Members whose last result was lost, so that a step would follow an unseen state."""
        self.halted: set[int] = set()
        """Rows whose episode has ended while autoreset is disabled."""
        self.underway: dict[int, None] = {}
        """Members that a first-ready caller has started, and has not received yet."""
        self.abandonments = self.calls_begun = self._questions = 0
        self.is_cancelled = False
        """Set from another thread, to end a wait as an interrupt would."""
        self.closed_because: str | None = None
        """Closed is not a phase: a signal handler or a thread may close the pool in any phase."""
        self.inside: list[FrameType] = []
        """The frames of the calls that are in the engine, the earliest first.

        They tell a call that was cut short from one that still runs, beneath a signal handler or
        in another thread. A lock could not: on Python 3.14 an interrupt can leave one held.
        """
        self._owner, self._num_members, self._error_class = owner, num_members, error_class

    @property
    def state(self) -> AsyncState:
        call = self.call
        return call.state if call else AsyncState.DEFAULT

    @property
    def moves(self) -> int:
        """How many calls may have reset, stepped or loaded an env."""
        return self.calls_begun - self._questions

    # Transitions

    def begin(self, call: PendingCall | None = None) -> None:
        """First-ready work passes no `call`, as it leaves none pending."""
        self.phase = BEGIN[self.phase]
        self.call = call
        self.calls_begun += 1

    def hand_back(self) -> None:
        self.phase = HAND_BACK[self.phase]

    def resume(self, state: AsyncState) -> PendingCall:
        if not self.call or self.call.state is not state:
            name = state.value
            message = f"Calling `{name}_wait` without any prior call to `{name}_async`."
            raise self.error(NoAsyncCallError, message, name)
        self.phase = RESUME[self.phase]
        return self.call

    def time_out(self) -> None:
        self.phase = TIME_OUT[self.phase]

    def finish(self) -> None:
        self.call = None
        self.phase = FINISH[self.phase]

    def give_up(self) -> None:
        self.phase = GIVE_UP[self.phase]

    def abandon(self) -> None:
        self.phase = ABANDON[self.phase]
        self.abandonments += 1
        self.call, self.needs_reset, self.underway = None, set(range(self._num_members)), {}

    def cancel_waits(self, is_cancelled: bool) -> None:
        self.is_cancelled = is_cancelled

    def close(self, reason: str) -> None:
        self.closed_because = reason

    # What a call's outcome means for its envs

    def note_question(self) -> None:
        """The call that has begun leaves every episode where it is."""
        self._questions += 1

    def note_lost(self, members: Iterable[int]) -> None:
        self.needs_reset.update(members)

    def note_reset(self, members: Iterable[int]) -> None:
        self.needs_reset.difference_update(members)

    def note_halted(self, touched: Iterable[int], halted: Iterable[int]) -> None:
        """Of the rows that a call has `touched`, only these are `halted` now."""
        self.halted.difference_update(touched)
        self.halted.update(halted)

    def note_started(self, members: Iterable[int]) -> None:
        self.underway.update(dict.fromkeys(members))

    def note_received(self, members: Iterable[int]) -> None:
        for member in members:
            del self.underway[member]

    # Guards

    def require_open(self) -> None:
        if self.closed_because:
            message = f"Trying to operate on `{self._owner}`, {self.closed_because}."
            raise self.error(ClosedEnvironmentError, message) from None

    def require_idle(self, method: str) -> None:
        if self.call:
            self.refuse(method)

    def refuse(self, method: str) -> NoReturn:
        self.require_open()
        pending = "step" if (state := self.state) is AsyncState.DEFAULT else state.value
        message = f"Calling `{method}` while waiting for a pending call to `{pending}` to complete."
        raise self.error(AlreadyPendingCallError, message, pending)

    def is_free(self, own: FrameType | None = None, patient: bool = False) -> bool:
        """Whether no call that came in before `own` is running. If `patient`, wait a little."""
        deadline = time.monotonic() + (_SECONDS_TO_LEAVE if patient else 0.0)
        for frame in list(itertools.takewhile(lambda frame: frame is not own, self.inside[:])):
            while _is_running(frame):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
            with contextlib.suppress(ValueError):
                self.inside.remove(frame)  # An interrupt kept it from doing so itself.
        return True

    def error(self, error_class: type[Exception], *arguments: str) -> Exception:
        return (self._error_class(error_class) if self._error_class else error_class)(*arguments)


def _is_running(frame: FrameType) -> bool:
    try:
        frame.clear()  # Python refuses this while the frame is running, in any thread.
    except RuntimeError as error:
        pass_on_interrupt(error)
        return True
    return False
