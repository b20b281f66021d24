"""Programs at a real pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess
import time

import pytest

from tests.support import run_script, write_script

pytestmark = pytest.mark.posix


class Session:
    def __init__(self, descriptor):
        self._descriptor, self.unread, self.everything = descriptor, "", ""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read_for(self, seconds):
        if select.select([self._descriptor], [], [], seconds)[0]:
            with contextlib.suppress(OSError):
                text = os.read(self._descriptor, 4096).decode()
                self.unread += text
                self.everything += text

    def expect(self, text):
        """Returns what came before it."""
        deadline = time.monotonic() + 30
        while text not in self.unread:
            assert time.monotonic() < deadline, (text, self.everything)
            self.read_for(0.1)
        before, _, self.unread = self.unread.partition(text)
        return before


@contextlib.contextmanager
def at_a_terminal(folder, body):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *write_script(folder, body)], **streams) as program:
        os.close(theirs)
        try:
            yield Session(ours)
        finally:
            program.kill()
            os.close(ours)


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_a_breakpoint_gives_one_worker_at_a_time_a_prompt(tmp_path, context):
    body = f"""
        class Stops(Counter):
            def step(self, action):
                if action == 9:
                    breakpoint()
                return super().step(action)

        def keep_stepping(envs):
            while True:
                envs.step([1, 1])

        signal.signal(signal.SIGINT, signal.default_int_handler)
        env_fns = [functools.partial(Stops, index) for index in (3, 4)]
        with vecenv.AsyncVectorEnv(env_fns, context={context!r}, step_timeout=1) as envs:
            envs.reset()
            pids = envs.call("pid")
            print("rewards", envs.step([9, 9])[1].tolist())
            try:
                print("stepping")
                keep_stepping(envs)
            except KeyboardInterrupt:
                envs.reset()
                print("same workers", envs.call("pid") == pids)
            print("echo", input())
    """
    with at_a_terminal(tmp_path, body) as session:
        answers = set()
        for pause in (1.5, 0.2):  # The first is longer than `step_timeout`.
            session.expect("(Pdb) ")
            time.sleep(pause)
            session.read_for(0)
            assert "(Pdb)" not in session.unread
            session.type("p self.index * 111, 'done'.upper()\n")
            answers.add(session.expect(", 'DONE')")[-3:])
            session.expect("(Pdb) ")
            session.type("continue\n")
        assert answers == {"333", "444"}
        session.expect("rewards [9.0, 9.0]")
        session.expect("stepping")
        session.type("\x03")
        session.expect("same workers True")
        session.type("back\n")
        session.expect("echo back")
        assert "Traceback" not in session.everything


def test_pdb_set_trace_works_too(tmp_path):
    body = """
        def stop():
            import pdb
            secret = 6 * 7
            pdb.set_trace()
            return secret

        with vecenv.AsyncVectorEnv(counters(1)) as envs:
            print("result", envs.call("run", stop))
    """
    with at_a_terminal(tmp_path, body) as session:
        session.expect("(Pdb) ")
        session.type("p secret + 1\n")
        session.expect("43")
        session.type("continue\n")
        session.expect("result (42,)")


def test_reading_the_terminal_never_freezes(tmp_path):
    body = """
        import subprocess

        def read():
            try:
                with open("/dev/tty") as terminal:
                    terminal.readline()
            except OSError:
                return subprocess.call(["head", "-n1", "/dev/tty"], stderr=subprocess.DEVNULL)

        with vecenv.AsyncVectorEnv(counters(2)) as envs:
            print("statuses", envs.call("run", read))
    """
    with at_a_terminal(tmp_path, body) as session:
        session.expect("statuses (1, 1)")


def test_a_breakpoint_with_no_terminal_says_what_to_do(tmp_path):
    body = 'vecenv.AsyncVectorEnv(counters(1)).call("run", lambda: breakpoint())'
    assert "Debug the env in SyncVectorEnv" in run_script(tmp_path, body).stderr
