import pathlib
import re
import subprocess
import sys

_EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def _returns(name, *arguments):
    command = [sys.executable, _EXAMPLES / name, *arguments]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(number) for number in re.findall(r"mean return.*: (\S+)", output)]


def test_ppo_learns_cartpole():
    assert _returns("ppo_cartpole.py")[0] > 400


def test_sb3_trains_on_a_game():
    before, after = _returns("sb3_simple_spread.py", "--steps", "4800")
    assert before != after
