import json
import subprocess
import sys

import pytest

import vecenv

pytestmark = pytest.mark.peers

_QUICK = ("--num-envs", "4", "--duration", "0.05")


def _run(*arguments):
    command = [sys.executable, "-m", "vecenv", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_bench_ends_with_code_that_builds_the_fastest():
    result = _run("bench", "gymnasium.envs:CartPole-v1", *_QUICK, "--num-workers", "2")
    lines = result.stdout.splitlines()
    ranked = [
        line[:30].strip() for line in lines if line.endswith("%") and not line.startswith("limit")
    ]
    assert len(ranked) == 6 and any(line.startswith("limit") for line in lines)
    names = {"vecenv": vecenv, "gymnasium": sys.modules["gymnasium"]}
    exec(lines[-1], names)
    names["envs"].close()
    assert ranked[0].endswith(type(names["envs"]).__name__) and names["envs"].num_envs == 4


def test_bench_json_and_plot(tmp_path):
    result = _run("bench", "CartPole-v1", *_QUICK, "--json", "--plot", tmp_path / "curve.png")
    report = json.loads(result.stdout)
    assert all(rate > 0 for rate in report["steps_per_second"].values())
    assert report["fastest"] in report["steps_per_second"]
    assert list(report["steps_per_second_by_num_envs"]) == ["1", "2", "4"]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["bench", "Nothing-v0"], "Nothing"),
        (["bench", "no_module:Env-v0"], "no_module"),
        (["bench", "CartPole-v1", "-n", "0"], "positive integer"),
        (["bench", "CartPole-v1", "-n", "1000000000"], "limited"),
        (["bench", "CartPole-v1", "-d", "nan"], "positive number"),
        (["bench", "CartPole-v1", "-n", "2", "-w", "3"], "more than"),
        (["bench", "CartPole-v1", "--plot", "curve.txt"], "png"),
        (["check", "Nothing-v0"], "Nothing"),
        (["teleport"], "teleport"),
    ],
)
def test_bad_input_gets_one_line(arguments, text):
    result = _run(*arguments)
    assert result.returncode != 0 and result.stdout == ""
    assert len(result.stderr.splitlines()) == 1 and text in result.stderr


@pytest.mark.parametrize(
    "env_id",
    ["CartPole-v1", "tests.cli.odd_envs:Statistics-v0", "mo_gymnasium:deep-sea-treasure-v0"],
)
def test_check_passes_a_sound_env(env_id):
    result = _run("check", env_id)
    assert result.returncode == 0 and "same results on every backend" in result.stdout
    assert "ok    It resumes exactly" in result.stdout


def test_an_env_that_cannot_resume_still_passes():
    result = _run("check", "tests.cli.odd_envs:Locked-v0", "--steps", "5")
    assert result.returncode == 0 and "does not resume exactly" in result.stdout
    assert "Odd.lock" in result.stdout


# A checkpoint holds the env's global generators and its class's state, so those faults resume.
_CANNOT_RESUME = ("Unseeded", "SetOrder", "Vectors")
_CAUSES = {
    "Unseeded": "ignores its seed",
    "GlobalRandom": "draws from `np.random`",
    "SeedsGlobal": "SyncVectorEnv and ThreadVectorEnv that go wrong",
    "SharedGenerator": "odd_envs.SHARED`, a generator that all its copies share",
    "ClassState": "another copy in its process",
    "SetOrder": "fresh interpreter",
    "Threads": "BLAS thread count",
    "OutOfSpace": "outside its space",
    "Twins": "two copies in one process, with one seed",
    "Vectors": "has no `reward_space`",
    "Lonely": "fails beside a second copy",
}


@pytest.mark.parametrize("fault", _CAUSES)
def test_check_names_the_cause_and_no_other(fault, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)  # tox sets it, which hides one fault.
    result = _run("check", f"tests.cli.odd_envs:{fault}-v0", "--steps", "10")
    assert result.returncode == 1
    assert [name for name, cause in _CAUSES.items() if cause in result.stdout] == [fault]
    assert ("does not resume" in result.stdout) == (fault in _CANNOT_RESUME)


def test_check_does_not_say_that_envs_draw_alike_if_their_reset_seeds_the_generator():
    result = _run("check", "tests.cli.odd_envs:Reseeds-v0", "--steps", "10")
    assert _CAUSES["ClassState"] in result.stdout and "same numbers" not in result.stdout


def test_check_shows_where_an_env_raises():
    result = _run("check", "tests.cli.odd_envs:Raises-v0")
    assert result.returncode == 1 and 'raise KeyError("boom")' in result.stdout


def test_check_points_to_the_flag_for_an_info_that_differs():
    command = ("check", "tests.cli.odd_envs:Timed-v0", "--steps", "3")
    assert "--ignore-info-key" in _run(*command).stdout
    assert _run(*command, "--ignore-info-key", "wall").returncode == 0
