"""Linux and macOS.

A name in `os`, `signal` or `fcntl` exists only if the C library that Python was built against had
it, and conda builds against an old one. So whatever is not in every POSIX system comes from the C
library that is loaded now.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import contextlib
import ctypes
import errno
import faulthandler
import fcntl
import itertools
import mmap
import multiprocessing.connection
import os
import resource
import select
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine.host import ENDING, PARENT, Board
from vecenv._engine.workers.platform import terminal
from vecenv._interrupts import pass_on_interrupt

_IS_LINUX = sys.platform == "linux"
HAS_MAILBOXES = _IS_LINUX
"""Whether a semaphore can live in shared memory."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_MAP_FIXED, _MFD_CLOEXEC, _F_SETSIG = 0x10, 1, 10
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2 << 20
_MOST_CORES = 8192
_SIGACTION_BYTES = 512
"""More than `struct sigaction` takes anywhere. We only hand it back, and never look inside."""
_TOP_BYTE = 7 if sys.byteorder == "little" else 0
_IS_OWN_PAGE = bytes(byte >> 5 in (0b100, 0b010) for byte in range(256))
"""By the top three bits of its entry in `pagemap`: present, swapped out, and the file's."""

_SHOW_STACK = signal.SIGURG  # Ignored by default, so harmless to a worker that is not ready.
_JOB_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What schedulers send to every process of a job, to warn that it is about to end."""
_LOST_STATUS = 255
"""What `multiprocessing` reports for the children of a fork server that has died."""

_segments_made = itertools.count()

on_fork = os.register_at_fork
yield_core = getattr(os, "sched_yield", _libc.sched_yield)
current_core: Any = ctypes.PyDLL(None).sched_getcpu if _IS_LINUX else None


# Memory


class Segment:
    """Shared memory with no path: nothing in /dev/shm to fill up, unlink or leak.

    A worker inherits it empty, and it grows afterwards. That order lets workers build their envs
    before anyone knows how large the buffers must be.
    """

    def __init__(self, inherited: Any = None) -> None:
        self.name = f"{next(_segments_made):016x}"
        if inherited is not None:
            self.descriptor: int = inherited if type(inherited) is int else inherited.detach()
        elif _IS_LINUX and hasattr(_libc, "memfd_create"):
            self.descriptor = _libc.memfd_create(b"vecenv", _MFD_CLOEXEC)
            if self.descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        else:
            import tempfile

            self.descriptor, path = tempfile.mkstemp(prefix="vecenv")
            os.unlink(path)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (reduction.DupFd(self.descriptor),)

    def reserve(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def map(self, size: int, offset: int = 0, private: bool = False) -> mmap.mmap:
        """These bytes, valid while anything refers to them. Writes to a `private` map stay in it.

        Python's map of a file would hold a descriptor for that long too, past the env's `close()`.
        So the file is laid over an anonymous map, which frees it with no finalizer that could
        swallow Ctrl-C.
        """
        size = max(size, 1)
        if not private and os.fstat(self.descriptor).st_size < offset + size:
            os.ftruncate(self.descriptor, offset + size)
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            flags = _MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            if _libc.mmap(address, size, access, flags, self.descriptor, offset) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            advice = "Use fewer envs or smaller observations."
            raise OSError(errno.ENOMEM, f"Cannot map {size:,} bytes. {advice}") from None
        return memory


def offer(segment: Segment, notes: Connection) -> None:
    """Pass a segment to a worker that is running already, for `map_offered`."""
    with contextlib.suppress(ConnectionError), as_socket(notes) as channel:  # It may have died.
        socket.send_fds(channel, [segment.name.encode()], [segment.descriptor])


def map_offered(notes: Connection, name: str, size: int, start: int, stop: int) -> mmap.mmap:
    """The whole segment. Each worker makes a share of it ready, the bytes `start` to `stop`."""
    with as_socket(notes) as channel:
        while True:  # An interrupt in the caller can leave an earlier offer unused.
            offered, (descriptor,), *_ = socket.recv_fds(channel, len(name), 1)
            with contextlib.closing(Segment(descriptor)) as segment:
                if offered.decode() == name:
                    # Linux aligns a map to huge pages only if it is a whole number of them.
                    memory = segment.map(size + -size % _HUGE_PAGE)
                    _use_huge_pages(memory, start // _HUGE_PAGE, stop // _HUGE_PAGE)
                    return memory


def _use_huge_pages(memory: mmap.mmap, first: int, stop: int) -> None:
    """NumPy asks for these for its own large arrays. They are several times quicker to get."""
    if not _IS_LINUX:
        return
    for offset in range(first * _HUGE_PAGE, stop * _HUGE_PAGE, _HUGE_PAGE):
        with contextlib.suppress(OSError):  # The kernel is too old, or has none to spare.
            memory[offset]  # Linux passes over a range that has never been touched.
            memory.madvise(_MADV_COLLAPSE, offset, _HUGE_PAGE)


def as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


class EditCounter:
    """Counts the pages of a private map that have been written to. Zero if that is unknown."""

    def __init__(self, memory: mmap.mmap) -> None:
        first = ctypes.addressof(ctypes.c_char.from_buffer(memory)) // mmap.PAGESIZE
        self._entries = len(memory) // mmap.PAGESIZE * 8, first * 8
        self._faults = self._count = 0

    def __call__(self) -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = usage.ru_minflt + usage.ru_majflt
        if faults != self._faults:  # The first write to a page always causes a fault.
            try:
                with open("/proc/self/pagemap", "rb", buffering=0) as file:
                    entries = os.pread(file.fileno(), *self._entries)
            except OSError as error:
                pass_on_interrupt(error)
                return 0
            self._count = entries[_TOP_BYTE::8].translate(_IS_OWN_PAGE).count(1)
            self._faults = faults
        return self._count


# Cores and descriptors


def allowed_cores(pid: int = 0) -> list[int]:
    """Those of this process by default, and all the machine's if the system does not tell."""
    mask = ctypes.create_string_buffer(_MOST_CORES // 8)
    if not _IS_LINUX or _libc.sched_getaffinity(pid, len(mask), mask):
        return list(range(os.cpu_count() or 1))
    bits = int.from_bytes(mask.raw, "little")
    return [core for core in range(bits.bit_length()) if bits >> core & 1]


def allow_cores(cores: Sequence[int]) -> None:
    """For the calling thread, where there is a `current_core`."""
    mask = sum(1 << core for core in cores).to_bytes(_MOST_CORES // 8, "little")
    _libc.sched_setaffinity(0, len(mask), mask)


def reserve_descriptors(count: int, may_fall_short: bool = False) -> None:
    """Raise the soft limit on open files if so many more need that. Fails past the hard limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _num_descriptors() + count
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    most = sys.maxsize if hard == resource.RLIM_INFINITY else hard
    if needed > most and not may_fall_short:
        raise OSError(
            errno.EMFILE,
            f"The workers need about {needed} file descriptors, but the limit is {hard}. "
            "Raise it with `ulimit -n`, or pass a smaller `num_workers`.",
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed, most), hard))


def _num_descriptors() -> int:
    # Importing psutil for this would take as long as starting several workers.
    return len(os.listdir("/proc/self/fd" if _IS_LINUX else "/dev/fd"))


def wait_readable(sockets: Sequence[Any], timeout: float) -> list[Any]:
    return multiprocessing.connection.wait(sockets, timeout)


# Signals


def swap_handler(number: int, handler: Any) -> None:
    """Replace a signal's Python handler, and keep what C code has put in front of it.

    `signal.signal` alone would remove a handler such as that of `faulthandler.register`.
    """
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(number, None, action)
    _signal.signal(number, handler)
    _libc.sigaction(number, action, None)


# Starting a worker


def start_helpers(start_method: str) -> None:
    """Start multiprocessing's helper processes early: doing so changes the signal mask."""
    if start_method == "fork":
        return
    from multiprocessing import forkserver, resource_tracker

    resource_tracker.ensure_running()
    if start_method == "forkserver":
        forkserver.ensure_running()


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started here gets no signal before `bind_to_caller` is ready for it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, *_JOB_SIGNALS})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def bind_to_caller(
    caller: int, lifeline: Connection, notes: Connection, board: Board, lock: Segment
) -> terminal.Terminal | None:
    """In a new worker: leave signals to the caller, and die when its end of `lifeline` closes.

    The worker leads a process group, so that whatever its envs start ends with it.

    A forked worker copies every page of memory on which it touches a Python object. So this calls
    C functions directly, such as those of `_signal`, and not their wrappers in Python.
    """
    board[PARENT] = os.getppid()
    os.set_blocking(notes.fileno(), False)
    faulthandler.enable(notes.fileno())
    faulthandler.register(_SHOW_STACK, notes.fileno(), all_threads=False)
    os.setpgid(0, 0)
    # Outside the terminal's group, writing to it still works, and reading fails at once.
    _signal.signal(_signal.SIGTTOU, _signal.SIG_IGN)
    _signal.signal(_signal.SIGTTIN, _signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    _leave_signals_to(caller, board)
    if _IS_LINUX:
        # The kernel does the killing, so a C call that holds the GIL is no obstacle. Unlike
        # PDEATHSIG, this outlasts the creating thread and works through a fork server.
        fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        if poller.poll(0):  # The caller had gone before the kernel was told.
            os._exit(1)
    else:
        threading.Thread(target=_die_with, args=(lifeline,), daemon=True).start()
    return terminal.Terminal(caller, lifeline, board, lock.descriptor)


def _leave_signals_to(caller: int, board: Board) -> None:
    """Make the worker survive the signals that its caller survives.

    It uses handlers, because SIG_IGN would be inherited by the programs that envs run.
    """
    worker, handled_at_first = os.getpid(), _handled_signals(caller)

    def end_unless_handled(number: int, frame: Any) -> None:
        # The caller's handler may have come later, or have removed itself by now.
        is_handled = (handled_at_first | _handled_signals(caller)) >> (number - 1) & 1
        if board[ENDING] or not is_handled or os.getpid() != worker:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    _signal.signal(_signal.SIGINT, lambda number, frame: None)
    for number in _JOB_SIGNALS:
        _signal.signal(number, end_unless_handled)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, (_signal.SIGINT, *_JOB_SIGNALS))


def _handled_signals(pid: int) -> int:
    """A mask of the signals that this process catches or ignores.

    If that is unknown, it has them all. That is safe, because the workers end with the caller.
    """
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as status:
            lines = status.read().splitlines()
    except OSError:
        return -1
    masks = [int(line[7:], 16) for line in lines if line.startswith((b"SigIgn:", b"SigCgt:"))]
    return sum(masks) if masks else -1


def _die_with(lifeline: Connection) -> None:
    with contextlib.suppress(OSError):
        lifeline.poll(None)
    with contextlib.suppress(OSError):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


# Watching and ending a worker


def ask_for_stack(process: BaseProcess, lifeline: Connection) -> None:
    if process.pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, _SHOW_STACK)


def read_notes(notes: Connection) -> bytes:
    return os.read(notes.fileno(), 1 << 16)


def has_ended(process: BaseProcess) -> bool:
    if process.exitcode is None:
        if _exists(process.pid):
            return False
        # With SIGCHLD ignored there is no exit status. A fork server reports it a moment late.
        process.join(0.05)
        return True
    return not (process.exitcode == _LOST_STATUS and _is_running(process.pid))


def exit_status(process: BaseProcess, parent: int) -> int | None:
    is_lost = process.exitcode == _LOST_STATUS and parent and not _is_running(parent)
    return None if is_lost else process.exitcode


def _exists(pid: int | None) -> bool:
    try:
        os.kill(pid or 0, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _is_running(pid: int | None) -> bool:
    """A zombie does not count, nor a process of another session that has reused the id."""
    import psutil

    try:
        status = psutil.Process(pid).status()
        return bool(status != psutil.STATUS_ZOMBIE and os.getsid(pid or 0) == os.getsid(0))
    except (psutil.Error, ProcessLookupError):
        return False


def has_group(process: BaseProcess) -> bool:
    """Whether anything that this worker's envs have started is still running."""
    try:
        os.killpg(process.pid or 0, 0)
    except (ProcessLookupError, PermissionError):
        return False
    import psutil

    for other in psutil.process_iter():  # In a container, nobody may reap the dead.
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def end_group(process: BaseProcess, kill: bool) -> None:
    """Terminate or kill a worker, and whatever its envs have started."""
    pid, number = process.pid, signal.SIGKILL if kill else signal.SIGTERM
    is_gone = has_ended(process)
    if not pid or (is_gone and _exists(pid) and process.exitcode != _LOST_STATUS):
        return  # Its id has passed to a stranger, so nothing was left of its group.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if not is_gone and os.getpgid(pid) != pid:  # It is starting, or at a prompt.
            os.kill(pid, number)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
