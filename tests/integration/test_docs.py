"""Every Python example in the manual runs, and every public name is in it."""

import importlib
import pathlib
import re

import pytest

from tests.support import run_script

_ROOT = pathlib.Path(__file__).parents[2]
_PAGES = [_ROOT / "README.rst", *sorted(_ROOT.glob("docs/*.rst"))]
_BLOCK = re.compile(r"^\.\. code-block:: python\n((?:\n| {4}.*\n)+)", re.MULTILINE)
_EXAMPLES = [
    pytest.param(
        code, id=f"{page.stem}-{number}", marks=[pytest.mark.ray] * (page.stem == "cluster")
    )
    for page in _PAGES
    for number, code in enumerate(_BLOCK.findall(page.read_text()))
]
_FRONTS = ["baselines", "gym21", "gym26", "sb3", "supersuit", "tianshou"]


@pytest.mark.parametrize("code", _EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch, request):
    if request.node.get_closest_marker("ray"):
        monkeypatch.setenv("RAY_ADDRESS", request.getfixturevalue("ray_cluster").cluster.address)
    result = run_script(tmp_path, code, guard=False, preamble="")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "module", ["", ".utils", ".wrappers", ".testing", ".errors", *(f".compat.{n}" for n in _FRONTS)]
)
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text() for page in _PAGES)
    names = importlib.import_module(f"vecenv{module}").__all__
    assert [name for name in names if not re.search(rf"``[\w.]*\b{name}\b", manual)] == []


def test_ci_runs_the_readmes_test_command():
    *_, readmes, others = (_ROOT / ".ci/run").read_text().splitlines()
    assert f"    {readmes}\n" in (_ROOT / "README.rst").read_text() and "windows" in others
