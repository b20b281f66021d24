"""Tying a worker's life to its caller's, and keeping Ctrl-C for the caller alone."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

_POSIX = sys.platform != "win32"


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A process started here is born with it blocked."""
    with contextlib.ExitStack() as stack:
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(previous):
            # Blocking is not enough: the kernel would deliver the signal to another thread.
            caught: set[int] = set()
            stack.callback(lambda: signal.raise_signal(signal.SIGINT) if caught else None)
            stack.callback(signal.signal, signal.SIGINT, previous)
            signal.signal(signal.SIGINT, lambda number, frame: caught.add(number))
        if _POSIX:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def bind_to_caller(lifeline: Connection) -> None:
    """In a new worker: ignore Ctrl-C, and die when the caller's end of `lifeline` closes.

    The worker leads a process group, so that whatever its envs start ends with it.
    """
    # A handler, because SIG_IGN would be inherited by the programs that envs run.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if _POSIX:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # The group may still use the terminal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    if sys.platform == "linux":
        # The kernel does the killing, so a C call that holds the GIL is no obstacle. Unlike
        # PDEATHSIG, this outlasts the creating thread and works through a fork server.
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if lifeline.poll():
            os._exit(1)
    else:
        threading.Thread(target=_die_with, args=(lifeline,), daemon=True).start()


def _die_with(lifeline: Connection) -> None:
    with contextlib.suppress(OSError):
        lifeline.poll(None)
    if _POSIX:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def has_ended(process: BaseProcess) -> bool:
    if process.exitcode is None and _POSIX and not _exists(process):
        # With SIGCHLD ignored there is no exit status. A fork server reports it a moment late.
        process.join(0.05)
        return True
    return process.exitcode is not None


def _exists(process: BaseProcess) -> bool:
    try:
        os.kill(process.pid or 0, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def end_group(process: BaseProcess, kill: bool) -> None:
    """Terminate or kill a worker, and whatever its envs have started."""
    if _POSIX and process.pid:
        if process.exitcode is not None and _exists(process):
            return  # Its id has passed to a stranger, so nothing was left of its group.
        try:
            os.killpg(process.pid, signal.SIGKILL if kill else signal.SIGTERM)
            return
        except (ProcessLookupError, PermissionError):
            pass  # It leads no group yet, or the group is empty by now.
    process.kill() if kill else process.terminate()


def release_sentinel(process: BaseProcess) -> None:
    """`Process.close` would do, but makes `is_alive` and `exitcode` raise from then on."""
    popen = process._popen  # type: ignore[attr-defined]
    if popen.returncode is None:
        popen.returncode = 255  # Unknown. Nothing may wait on the closed sentinel.
    popen.close()


def forget_child(process: BaseProcess) -> None:
    """After a bare `os.fork`, `multiprocessing` would end the parent's children at exit."""
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
