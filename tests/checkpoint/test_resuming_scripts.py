"""The ordinary resume: a new run of a script, with other arguments."""

import argparse
import ast
import dataclasses
import functools
import importlib
import re
import shutil
import sys
import textwrap

import gymnasium
import numpy as np
import pytest

from tests.checkpoint.surrounded_envs import Reports, future
from tests.support import assert_identical, play, run_script
from vecenv import AsyncVectorEnv, SyncVectorEnv, load_state, save_state


class HoldsArgs(Reports):
    def __init__(self, args):
        self.args = args

    def advance(self):
        return self.steps * self.args.scale, self.args.total_steps


class Scales(Reports):
    def __init__(self, scale):
        self.scale = scale

    def advance(self):
        return self.steps * self.scale

    def shown(self):
        return type(self.scale).__name__, repr(self.scale)[:14]


class DotDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class LenientDotDict(dict):
    __getattr__ = dict.get


@dataclasses.dataclass
class Args:
    scale: int
    total_steps: int
    resume: bool


def _omegaconf(**values):
    library = importlib.import_module("omegaconf").OmegaConf
    config = library.create(values | {"factor": values["scale"], "scale": "${factor}"})
    library.set_struct(config, True)  # As Hydra does.
    return config


_CONFIGS = [
    *(argparse.Namespace, Args, DotDict, LenientDotDict),
    pytest.param(_omegaconf, marks=pytest.mark.peers),
]


def _two_runs(backend, config, factory, scale=2):
    old = config(scale=2, total_steps=1000, resume=False)
    new = config(scale=scale, total_steps=5000, resume=True)
    source, target = (backend([factory(args)] * 2) for args in (old, new))
    source.reset(seed=0)
    future(source, 2)
    return save_state(source), target, new


def _refusal(target, state, **keywords):
    with pytest.raises(ValueError, match="differs from the saved run") as caught:
        load_state(target, state, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("config", _CONFIGS)
def test_a_refusal_names_every_field_and_its_first_way_on_keeps_them(backend, config):
    state, target, _ = _two_runs(backend, config, lambda args: lambda: HoldsArgs(args))
    message = _refusal(target, state)
    assert "`args.total_steps`: 1000, now 5000" in message
    assert "`args.resume`: False, now True" in message and "scale" not in message
    first, second = re.findall(r"load_state\(.*\)", message)
    assert "exclude" in first and "force=True" in second
    eval(first, {"load_state": load_state, "envs": target, "state": state})
    assert future(target, 1) == [["(6, 5000)"] * 2]


@pytest.mark.parametrize("config", _CONFIGS)
def test_on_the_sync_class_only_force_writes_to_the_scripts_args(config):
    state, target, args = _two_runs(
        SyncVectorEnv, config, lambda a: functools.partial(HoldsArgs, a)
    )
    assert "would overwrite `args.total_steps`, `args.resume`" in _refusal(target, state)
    load_state(target, state, exclude=["args"])
    assert target.envs[1].args is args and args.total_steps == 5000
    load_state(target, state, force=True)
    assert target.envs[1].args is args and args.total_steps == 1000


def test_with_workers_force_writes_nothing_in_the_caller(processes):
    state, target, args = _two_runs(processes, Args, lambda args: lambda: HoldsArgs(args))
    assert "would overwrite nothing" in _refusal(target, state)
    load_state(target, state, force=True)
    assert future(target, 1) == [["(6, 1000)"] * 2] and args.total_steps == 5000


def test_the_offered_names_include_those_that_were_passed():
    state, target, _ = _two_runs(SyncVectorEnv, Args, lambda args: lambda: HoldsArgs(args))
    message = _refusal(target, state, exclude=["resume"])
    names = ast.literal_eval(re.search(r"exclude=(\[.*\])", message)[1])
    assert names == ["resume", "args.total_steps"]


def test_a_refusal_points_out_the_attribute_that_may_be_a_copy():
    state, target, _ = _two_runs(SyncVectorEnv, Args, _NAMING_ONE_FIELD["closure"], scale=3)
    assert "`args.scale` is in `Scales.scale` too" in _refusal(target, state)
    load_state(target, state, exclude=["args.scale", "Scales.scale"])
    assert future(target, 1) == [["9", "9"]]


def _build(args):
    return Scales(args.scale)


def _with_a_lambda(args):
    return gymnasium.wrappers.TransformReward(Scales(2), lambda reward: reward * args.scale)


class Trainer:
    def __init__(self, args):
        self.args, self.step = args, args.total_steps

    def scale(self):
        return self.args.scale

    def __call__(self):
        return Scales(self.scale())


_NAMING_ONE_FIELD = {
    "closure": lambda args: lambda: Scales(args.scale),
    "default": lambda args: lambda args=args: Scales(args.scale),
    "partial": lambda args: functools.partial(_build, args),
    "held lambda": lambda args: functools.partial(_with_a_lambda, args),
    "object": Trainer,
    "method": lambda args: Trainer(args).__call__,
}


@pytest.mark.parametrize(
    ("form", "config"),
    [
        *((form, Args) for form in _NAMING_ONE_FIELD),
        ("closure", DotDict),
        pytest.param("closure", _omegaconf, marks=pytest.mark.peers),
    ],
)
def test_code_that_names_one_field_is_compared_by_that_field(backend, form, config):
    state, target, _ = _two_runs(backend, config, _NAMING_ONE_FIELD[form])
    load_state(target, state)
    assert future(target, 1) == [["6", "6"]]
    state, target, _ = _two_runs(backend, config, _NAMING_ONE_FIELD[form], scale=3)
    assert re.findall(r"args\.(\w+)`: (.*)", _refusal(target, state)) == [("scale", "2, now 3")]


_SCRIPT = """import argparse, pathlib, sys, vecenv
from tests.toy_envs import Counter
class Scaled(Counter):
    def step(self, action):
        return self.state, args.scale * super().step(action)[0][2], False, False, {}
"""


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_script_whose_env_names_one_of_its_arguments(tmp_path, context):
    def run(scale, total_steps):
        body = f"""
            args = argparse.Namespace(scale={scale}, total_steps={total_steps})
            path = pathlib.Path({str(tmp_path / "state")!r})
            with vecenv.AsyncVectorEnv([Scaled], context={context!r}) as envs:
                if path.exists():
                    vecenv.load_state(envs, path.read_bytes())
                else:
                    envs.step([0])
                    path.write_bytes(vecenv.save_state(envs))
                print(envs.step([0])[1])
        """
        return run_script(tmp_path, body, preamble=_SCRIPT)

    assert run(2, 1000).stdout == run(2, 5000).stdout == "[4.]\n"
    assert "`args.scale`: 2, now 3" in run(3, 1000).stderr


@pytest.mark.parametrize(
    "make",
    [lambda: np.linalg.norm, lambda: np.float32, lambda: DotDict(a=1), lambda: LenientDotDict(a=1)],
    ids=["function", "class", "dot-dict", "lenient dot-dict"],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_an_env_may_hold_a_librarys_function_or_class_or_a_dot_dict(backend, make, is_given):
    env_fn = functools.partial(Scales, make()) if is_given else lambda: Scales(make())
    source, target = backend([env_fn]), backend([env_fn])
    source.reset()
    load_state(target, save_state(source))
    assert target.get_attr("steps") == (0,) and target.call("shown") == source.call("shown")


@pytest.mark.peers
def test_a_mujoco_state_loads_where_its_model_lies_in_another_folder(tmp_path, monkeypatch):
    def build():
        return SyncVectorEnv([lambda: gymnasium.make("Hopper-v5")])

    source = build()
    moved = shutil.copy(source.get_attr("fullpath")[0], tmp_path)
    module = sys.modules["gymnasium.envs.mujoco.mujoco_env"]
    monkeypatch.setattr(module, "expand_model_path", lambda path: moved)
    target = build()
    assert target.get_attr("fullpath") == (moved,)
    source.reset(seed=0)
    load_state(target, save_state(source))
    assert_identical(play(target, 5), play(source, 5))


_PROJECT = {
    "__init__": "",
    "settings": "SCALE, visits, UNUSED = 1, [0], 0",
    "envs": """
        from project import settings
        from tests.checkpoint.surrounded_envs import Reports

        class Maze(Reports):
            def advance(self):
                from . import late
                settings.visits[0] += settings.SCALE
                late.count += bool(settings.__file__)
                return settings.visits[0], late.count
    """,
    "late": "count = 0",
}


def test_the_variables_of_an_installed_project(tmp_path, monkeypatch, request):
    (folder := tmp_path / "site-packages" / "project").mkdir(parents=True)
    for name, text in _PROJECT.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(folder.parent)
    names = ["project", *(f"project.{name}" for name in _PROJECT)]
    request.addfinalizer(lambda: [sys.modules.pop(name, None) for name in names])
    settings = importlib.import_module("project.settings")

    def build():
        return AsyncVectorEnv([lambda: gymnasium.make(spec)], context="fork")

    spec = gymnasium.envs.registration.EnvSpec("Maze", "project.envs:Maze")
    with build() as source:
        source.reset()
        future(source, 2)
        state = save_state(source)
    settings.UNUSED, settings.__file__ = 5, str(tmp_path / "moved" / "settings.py")
    with build() as target:
        load_state(target, state)
        assert future(target, 1) == [["(3, 3)"]]
    settings.SCALE = 2
    with build() as target:
        assert "`project.settings.SCALE`: 1, now 2" in _refusal(target, state)
        load_state(target, state, exclude=["settings.SCALE"])
        assert future(target, 1) == [["(4, 3)"]]
