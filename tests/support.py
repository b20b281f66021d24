"""Helpers that tests share."""

import contextlib
import copy
import pathlib
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
from gymnasium.vector import AutoresetMode

import vecenv

MODES = list(AutoresetMode)
README = pathlib.Path(__file__).parents[1] / "README.rst"
STORED = pathlib.Path(__file__).parent / "stored"


def assert_identical(ours, theirs, path="result"):
    """Same types, dtypes, key order and bits. Independent of `vecenv.testing`, which it checks."""
    if isinstance(theirs, dict):
        assert isinstance(ours, dict) and list(ours) == list(theirs), (path, ours, theirs)
        for key in theirs:
            assert_identical(ours[key], theirs[key], f"{path}[{key!r}]")
        return
    assert type(ours) is type(theirs), (path, ours, theirs)
    if isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (path, ours, theirs)
        if theirs.dtype.hasobject:
            assert_identical(ours.tolist(), theirs.tolist(), path)
        else:
            assert ours.tobytes() == theirs.tobytes(), (path, ours, theirs)
    elif isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs), (path, ours, theirs)
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(*pair, f"{path}[{index}]")
    else:
        assert ours == theirs, (path, ours, theirs)


def assert_close(ours, theirs):
    """As `assert_identical`, but for rounding: a stored file may come from another processor."""
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_close(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    elif np.asarray(theirs).dtype.kind == "f":
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    else:
        assert_identical(ours, theirs)


def assert_same_rollout(ours, theirs, steps, seed=7):
    """Step two Gymnasium-style vector envs together. Returns how many episodes ended."""
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert_identical(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(seed)
    endings = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        result = ours.step(actions)
        assert_identical(result, theirs.step(actions))
        done = result[2] | result[3]
        endings += done.sum()
        if ours.metadata["autoreset_mode"] is AutoresetMode.DISABLED and done.any():
            assert_identical(*(envs.reset(options={"reset_mask": done}) for envs in (ours, theirs)))
    return endings


def play(envs, steps):
    """The results of so many steps with fixed actions, without the wall time of episodes."""
    space, results = copy.deepcopy(envs.action_space), []
    space.seed(steps)
    for _ in range(steps):
        results.append(result := envs.step(space.sample()))
        result[4].get("episode", {}).pop("t", None)
        done = result[2] | result[3]
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and done.any():
            results.append(envs.reset(options={"reset_mask": done}))
    return results


def assert_resumes(source, target, moments=(0, 1, 9, 4), steps=14):
    """After each of these many further steps, `target` takes over and does as `source` does."""
    source.reset(seed=0)
    for moment in moments:
        play(source, moment)
        vecenv.load_state(target, vecenv.save_state(source))
        assert_identical(play(target, steps), play(source, steps))
        play(target, 2)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def within(seconds):
    """For promises that something does not hang; never for speed."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


_PREAMBLE = (
    "import os, signal, sys, time\nimport numpy as np, vecenv\nfrom tests.toy_envs import *\n"
)


def write_script(folder, body, guard=True, preamble=_PREAMBLE):
    """Returns the command that runs it."""
    body = textwrap.dedent(body)
    if guard:
        body = 'if __name__ == "__main__":\n' + textwrap.indent(body, "    ")
    path = folder / "program.py"
    path.write_text(preamble + body)
    return [sys.executable, "-u", "-W", "ignore::DeprecationWarning", path]


@contextlib.contextmanager
def script(folder, body, prefix=(), **options):
    """Run a user's program in a session of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, *write_script(folder, body, **options)]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(folder, body, seconds=90, **options):
    with script(folder, body, **options) as process:
        out, err = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess((), process.returncode, out, err)
