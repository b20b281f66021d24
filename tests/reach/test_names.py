"""What a function's code names, and whose code counts as the user's."""

import importlib
import os
import sys
import types

import gymnasium
import numpy as np
import pytest

from tests import toy_envs
from vecenv._reach.names import uses_of_local, variables_named_by
from vecenv._reach.users_code import UsersCode


def _function(source):
    namespace = {"__name__": "__main__", "__package__": "tests", "toy_envs": toy_envs, "os": os}
    exec(f"def function(args=None):\n    {source}", namespace)
    return namespace["function"]


def _named(source):
    variables = variables_named_by(_function(source), UsersCode())
    return {".".join([v.namespace["__name__"].split(".")[-1], v.name, *v.steps]) for v in variables}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("return len(table)", "table"),
        ("return config.env.scale + config['fee']", "config.env.scale config.fee"),
        ("config.count += 1", "config.count"),
        ("config.a.b = other[key]", "config.a.b other key"),
        ("global total; total = 1", "total"),
        ("return [scale * n for n in (lambda: rows.all)()]", "scale rows.all"),
        ("return (one if args else other).x", "one other.x"),
        ("return os.environ", "os.environ"),
    ],
)
def test_a_use_of_one_field_names_only_that_field(source, names):
    found = _named(source)
    # Some versions of Python repeat the instructions that follow a condition in each branch.
    assert {name.replace("one.x", "one") for name in found} == {
        f"__main__.{name}" for name in names.split()
    }


@pytest.mark.parametrize(
    "source",
    [
        "return toy_envs.Counter.metadata",
        "import tests.toy_envs; return tests.toy_envs.Counter.metadata",
        "import tests.toy_envs as toys; return toys.Counter.metadata",
        "from tests import toy_envs as toys; return toys.Counter.metadata",
        "from tests.toy_envs import Sampler, Counter; return Counter.metadata",
        "from .toy_envs import Counter; return lambda: Counter.metadata",
    ],
)
def test_an_attribute_of_a_module_names_only_that_variable(source):
    inside = {name for name in _named(source) if name.startswith("toy_envs.")}
    assert inside == {"toy_envs.Counter.metadata"}


def test_a_module_that_is_used_whole_names_all_its_variables():
    assert {"toy_envs.Counter", "toy_envs.Sampler"} < _named("return getattr(toy_envs, args)")


@pytest.mark.parametrize(
    ("source", "uses"),
    [
        ("return args.a, args.b.c", {("a",), ("b", "c")}),
        ("return lambda: args.a", {("a",)}),
        ("x = 1; return print(x, args), args.a", {(), ("a",)}),
        ("return locals()", {()}),
        ("return 1", set()),
    ],
)
def test_the_uses_of_a_parameter(source, uses):
    assert set(uses_of_local(_function(source), "args")) == uses


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, installer=None, folder_name="site-packages"):
        folder = tmp_path / name / folder_name
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("class Thing: pass")
        if installer:
            (record := folder / f"{name}-1.dist-info").mkdir()
            if installer != "pip from an index":
                (record / "direct_url.json").write_text("{}")
            (record / "INSTALLER").write_text(installer)
            (record / "RECORD").write_text(f"{name}/__init__.py,,\n")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setitem(sys.modules, name, None)  # So that it is removed afterwards.
        del sys.modules[name]
        return importlib.import_module(name)

    return install


def test_an_installed_package_counts_if_it_defines_the_given_code_or_came_from_source(install):
    indexed, built, condas = install("indexed"), install("built", "pip"), install("con", "conda")
    assert [UsersCode().defines(each) for each in (indexed, built, condas)] == [False, True, False]
    assert UsersCode([type("Derived", (indexed.Thing,), {})]).defines(indexed)


def test_a_folder_of_any_name_may_hold_installed_packages(install):
    assert not UsersCode().defines(install("vendored", "pip from an index", "lib"))
    assert UsersCode().defines(install("written", None, "lib"))


def test_libraries_never_count():
    classes = [gymnasium.Env, np.ndarray, types.SimpleNamespace, importlib.import_module, UsersCode]
    assert not any(map(UsersCode(classes).defines, classes))
    assert UsersCode().defines(toy_envs.Counter)
