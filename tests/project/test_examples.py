import pathlib
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.peers

_EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
each_way = pytest.mark.parametrize("way", [(), ("--rollout",)], ids=["step", "rollout"])


def _command(name, *arguments):
    return [sys.executable, _EXAMPLES / name, *arguments]


def _output(*command):
    return subprocess.run(_command(*command), capture_output=True, text=True, check=True).stdout


def _returns(output):
    return [float(number) for number in re.findall(r"mean return.*: (\S+)", output)]


@pytest.mark.timeout(400)
@each_way
def test_ppo_learns_cartpole_and_a_killed_run_ends_with_the_same_weights(tmp_path, way):
    unbroken = _output("ppo_cartpole.py", *way)
    # A random policy scores 22. How far training gets depends on the processor's rounding.
    assert _returns(unbroken)[0] > 100
    command = ("ppo_cartpole.py", *way, "--checkpoint", tmp_path / "run.pt")
    with subprocess.Popen(_command(*command), stdout=subprocess.PIPE, text=True) as killed:
        next(line for line in killed.stdout if line == "saved update 18\n")
        killed.kill()
    resumed = _output(*command)
    assert 18 <= int(re.match(r"resuming after update (\d+)", resumed)[1]) < 36
    assert resumed.splitlines()[-2:] == unbroken.splitlines()


@pytest.mark.timeout(400)
def test_continuous_ppo_learns_under_wrappers_and_resumes_to_the_same_weights(tmp_path):
    # Resuming from a copy of the unbroken run's checkpoint saves training the first half twice.
    command, unbroken = _command("ppo_continuous.py", "--checkpoint", tmp_path / "run.pt"), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            unbroken.append(line.rstrip())
            if line.startswith("update 8:"):
                shutil.copy(tmp_path / "run.pt", tmp_path / "copy.pt")
    # An untrained policy scores about 25, and the best 1000. Rounding decides how near it gets.
    assert run.returncode == 0 and _returns(unbroken[-1])[0] > 100
    first, *resumed = _output(
        "ppo_continuous.py", "--checkpoint", tmp_path / "copy.pt"
    ).splitlines()
    done = int(re.fullmatch(r"resuming after update (\d+)", first)[1])
    # The log of episodes must go on as it would have, as well as the weights.
    assert 8 <= done < 15 and resumed == unbroken[done:]


@pytest.mark.timeout(400)
def test_sb3_learns_a_game():
    before, after = _returns(_output("sb3_simple_spread.py", "--steps", "100000"))
    assert after > before + 5


def test_the_text_task_is_solved_alike_with_and_without_a_barrier():
    output = _output("async_text_task.py")
    first, second = re.findall(r"(\d+) tasks solved with (\d+)", output)
    assert first == second and first[0] == "64" and 64 < int(first[1]) <= 64 * 7
    # Each group has one opening and one answer, which its members reach in their own ways.
    groups = re.findall(r"group \d: \{'from \d+ to \d+'\} led to \{'\d+'\} in \[(.*)\]", output)
    assert len(groups) == 3 and "from 1 to 100" not in output
    assert any(len(set(lengths.split(", "))) > 1 for lengths in groups)


@pytest.mark.timeout(600)
def test_a_recurrent_policy_beats_the_same_network_without_memory():
    with_memory, without = _returns(_output("recurrent_ppo.py"))
    assert with_memory > 1.5 * without
