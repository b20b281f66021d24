"""The shape of the package, as docs/architecture.rst gives it."""

import ast
import pathlib
import re

import pytest

import vecenv

_ROOT = pathlib.Path(vecenv.__file__).parent
_FILES = {path.relative_to(_ROOT).as_posix(): path.read_text() for path in _ROOT.rglob("*.py")}
_LEVELS = [
    {"_wording", "utils", "_interrupts", "_pickling"},
    {"errors", "_data"},
    {"_capture"},
    {"_differences", "_engine"},
    {"envs"},
    {"wrappers", "compat", "_rollout", "_checkpoints"},
    {"_collect", "testing"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
_LEVEL = {part: level for level, parts in enumerate(_LEVELS) for part in parts}


def _imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "vecenv":
            yield from (f"vecenv.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("name", _FILES)
def test_imports_point_one_way_and_use_the_door(name):
    part = name.split("/")[0].removesuffix(".py")
    for module in _imports(_FILES[name]):
        if module.split(".")[0] == "vecenv":
            other = [*module.split("."), "__init__"][1]
            assert other == part or _LEVEL.get(other, _LEVEL["__init__"]) < _LEVEL[part], module
            assert part == "_engine" or not module.startswith("vecenv._engine."), module


def _matching(pattern, *folders):
    return [n for n, text in _FILES.items() if n.startswith(folders) and re.search(pattern, text)]


def test_only_the_fronts_know_their_words():
    assert _matching(r"final_obs|terminal_observation|['\"]restarted", "_engine", "_data") == []


def test_only_the_machine_assigns_its_fields():
    assert _matching(r"machine\.\w+(, [\w.]+)* = ", "") == []


def test_only_the_seam_asks_for_the_platform():
    assert {name.rsplit("/", 1)[0] for name in _matching(r"sys\.platform|os\.name", "")} == {
        "_engine/workers/platform"
    }
