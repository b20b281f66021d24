"""The package as users get it."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import vecenv

pytestmark = pytest.mark.thorough

_ROOT = pathlib.Path(__file__).parents[2]
_CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def _run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=_CLEAN, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout_with_no_extra(tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(
        _ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    _run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    if source == "wheel":
        _run(python, "-m", "pip", "wheel", "--no-deps", copy, cwd=tmp_path)
        (target,) = tmp_path.glob("vecenv-*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "copy")):
            _run("git", *arguments, cwd=copy)
        target = f"git+{copy.as_uri()}"
    _run(python, "-m", "pip", "install", target, cwd=tmp_path)
    shutil.rmtree(copy)

    assert list(tmp_path.glob("venv/lib/*/site-packages/vecenv/py.typed"))
    assert list(tmp_path.glob(f"venv/lib/*/site-packages/vecenv-{vecenv.__version__}.dist-info"))
    assert "make_vec" in _run(
        python.with_name("vecenv"), "bench", "CartPole-v1", "-d", "0.05", cwd=tmp_path
    )
    program = """if True:
        from vecenv.compat import baselines, gym21, gym26, supersuit, tianshou
        print(gym21.make("CartPole-v1", 2).reset().shape)
        import vecenv
        for use in (lambda: __import__("vecenv.compat.sb3"), lambda: vecenv.RayVectorEnv([int])):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    output = _run(python, "-c", program, cwd=tmp_path)
    assert "(2, 4)" in output and "vecenv[sb3]" in output and "vecenv[ray]" in output


def test_importing_loads_no_optional_package():
    loaded = _run(
        sys.executable, "-c", "import sys, vecenv.testing; print(*sys.modules)", cwd=_ROOT
    )
    optional = {"gym", "matplotlib", "pettingzoo", "ray", "stable_baselines3", "tianshou", "torch"}
    assert not optional & set(loaded.split())
