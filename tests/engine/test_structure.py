"""The shape of the package, as docs/architecture.rst gives it."""

import ast
import graphlib
import pathlib
import re

import pytest

import vecenv
from vecenv._engine.pool.state import StateMachine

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


def test_only_the_scheduler_writes_to_lanes():
    writes = r"lane\.\w+(, [\w.\[\]]+)* [+]?= |lane\.queue\.(append|extend|pop|clear|remove)"
    assert _matching(writes, "") == ["_engine/pool/scheduler.py"]


def test_the_shards_modules_have_no_circle_of_imports():
    names = (name for name in _FILES if name.startswith("_engine/shard/"))
    graph = {}
    for name in names:
        found = re.findall(r"from vecenv\._engine\.shard(?:\.(\w+))? import (.*)", _FILES[name])
        graph[pathlib.Path(name).stem] = [
            m for one, many in found for m in ([one] if one else many.split(", "))
        ]
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= {"shard", "episodes"}


def test_the_machine_refuses_a_transition_that_its_table_lacks():
    machine = StateMachine("Test", 1)
    for event in (machine.finish, machine.hand_back, machine.time_out, machine.give_up):
        with pytest.raises(RuntimeError, match="the pool is idle"):
            event()
    machine.begin()
    with pytest.raises(RuntimeError, match="the pool is working, not idle"):
        machine.begin()


@pytest.mark.parametrize("name", _FILES)
def test_every_module_and_class_says_what_it_is_for(name):
    tree = ast.parse(_FILES[name])
    parts = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))]
    assert [getattr(part, "name", name) for part in parts if not ast.get_docstring(part)] == []
