"""The `AsyncState` machine. Nothing else assigns its fields.

==========  ===========================  ======================================================
transition  from, to                     when
==========  ===========================  ======================================================
begin       DEFAULT, WAITING_*           a call starts
hand_back   stays                        the engine returns to the caller, the call still pending
resume      stays WAITING_*              the caller comes back to wait
time_out    stays WAITING_*              the wait ends early: `reset` may now abandon the call
finish      any, DEFAULT                 the call has ended, or has been abandoned
interrupt   stays                        an exception came between the halves of a whole call
close       any, closed                  for good
==========  ===========================  ======================================================

`in_flux` is set on the way into the engine and cleared on the way out. Finding it set therefore
proves that Ctrl-C, or another signal's exception, cut a call short, wherever it landed. No `except`
clause could promise as much, as it can be interrupted itself.

`inside` holds the frames of the calls that are in the engine, the earliest first. That tells a call
that was cut short from one that is still running, beneath a signal handler or in another thread. A
lock could not: on Python 3.14 an interrupt can leave one held for good.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from gymnasium.vector.async_vector_env import AsyncState

from vecenv._interrupts import pass_on_interrupt
from vecenv.errors import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

__all__ = ["AsyncState", "ErrorClass", "StateMachine"]

ErrorClass = Callable[[type[Exception]], type[Exception]]
"""Gives the class that a front raises in place of one of Gymnasium's."""
_DEFAULT = AsyncState.DEFAULT
_SECONDS_TO_LEAVE = 0.25


class StateMachine:
    def __init__(self, owner: str, error_class: ErrorClass | None = None) -> None:
        self.state = _DEFAULT
        self.in_flux = False
        self.timed_out = False
        self.closed_because: str | None = None
        self.inside: list[FrameType] = []
        self._owner, self._error_class = owner, error_class

    # Transitions

    def begin(self, state: AsyncState = _DEFAULT) -> None:
        """With no `state`, for work on first-ready envs, which leaves no call pending."""
        self.in_flux = True
        self.state = state

    def hand_back(self) -> None:
        self.in_flux = False

    def resume(self, state: AsyncState) -> None:
        if self.state is not state:
            call = state.value
            raise self.error(
                NoAsyncCallError,
                f"Calling `{call}_wait` without any prior call to `{call}_async`.",
                call,
            )
        self.in_flux = True

    def time_out(self) -> None:
        self.timed_out, self.in_flux = self.state is not _DEFAULT, False

    def finish(self) -> None:
        self.state, self.timed_out = _DEFAULT, False
        self.in_flux = False

    def interrupt(self) -> None:
        if self.state is not _DEFAULT and not self.timed_out:
            self.in_flux = True

    def close(self, reason: str) -> None:
        self.closed_because = reason

    # Guards

    def require_open(self) -> None:
        if self.closed_because:
            message = f"Trying to operate on `{self._owner}`, {self.closed_because}."
            raise self.error(ClosedEnvironmentError, message) from None

    def require_idle(self, method: str) -> None:
        if self.state is not _DEFAULT:
            self.refuse(method)

    def refuse(self, method: str) -> NoReturn:
        self.require_open()
        pending = "step" if self.state is _DEFAULT else self.state.value
        message = f"Calling `{method}` while waiting for a pending call to `{pending}` to complete."
        raise self.error(AlreadyPendingCallError, message, pending)

    def is_free(self, own: FrameType | None = None, patient: bool = False) -> bool:
        """Whether no call that came in before `own` is running, or if `patient` soon none is."""
        deadline = time.monotonic() + _SECONDS_TO_LEAVE * patient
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
