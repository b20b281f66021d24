"""Which code is the user's, so that a state or a rollout must follow its variables."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import pathlib
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

from vecenv._reach.modules import namespace_of
from vecenv._script import SCRIPT

_REPLACED = (
    "vecenv",
    "gymnasium",
    "gym",
    "stable_baselines3",
    "baselines",
    "tianshou",
    "supersuit",
)
_FRAMEWORKS = (
    *("numpy", "scipy", "pandas", "sklearn", "ray", "keras", "tensorflow", "transformers"),
    *("torch", "tensordict", "torchrl", "lightning", "pytorch_lightning"),
    *("jax", "jaxlib", "flax", "equinox", "haiku"),
)
LIBRARIES = frozenset({*_REPLACED, *_FRAMEWORKS})
"""Packages that are never the user's, even if an env or a policy is of one of their classes."""
_FOLDERS_OF_INSTALLED = ("site-packages", "dist-packages")
_FROM_SOURCE = "direct_url.json"
"""The record of a package from a folder, a file or a repository, as after `pip install .`."""


class UsersCode:
    """The script, its package, every module that no package index gave, and some more packages.

    Those are the ones that define the classes and functions in `defined_by`, or a base of one.
    """

    def __init__(self, defined_by: Iterable[Any] = ()) -> None:
        modules = [namespace_of("__main__").get("__package__")]
        for code in defined_by:
            definitions = code.__mro__ if isinstance(code, type) else [code]
            modules += map(module_of, definitions)
        self._packages = {module.partition(".")[0] for module in modules if type(module) is str}

    def has_module(self, module: Any) -> bool:
        """`module` is a name. A notebook's class may name a module that does not exist."""
        if module in SCRIPT:
            return True
        if type(module) is not str:
            return False
        package, namespace = module.partition(".")[0], namespace_of(module)
        if package in LIBRARIES:
            return False
        path = namespace.get("__file__")
        if type(path) is not str:  # A package may be a mere folder, with no `__init__.py`.
            return "__path__" in namespace and package not in sys.stdlib_module_names
        origin = _origin(path, package)
        return origin == "user" or (origin == "index" and package in self._packages)

    def defines(self, code: Any) -> bool:
        """Whether a class, a function or a module is the user's."""
        return self.has_module(module_of(code))


def module_of(code: Any) -> Any:
    """The name of the module in which it was written, whatever `functools.wraps` has claimed."""
    if type(code) is types.FunctionType:
        return code.__globals__.get("__name__")
    if issubclass(type(code), types.ModuleType):
        return object.__getattribute__(code, "__dict__").get("__name__")
    return getattr(code, "__module__", None)


@functools.cache
def _origin(path: str, package: str) -> str | None:
    """Whether a module's file is from the "user" or from an "index". None if it is neither."""
    if not path.endswith((".py", ".pyc")):
        return None
    for folder in pathlib.Path(path).parents:
        if folder.name in _FOLDERS_OF_INSTALLED:
            return "user" if package in _recorded_in(folder, _FROM_SOURCE) else "index"
    pythons_folder = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
    if os.path.normcase(path).startswith(pythons_folder):
        return None
    for own in (pathlib.Path(path), *pathlib.Path(path).parents):
        # `pip install --target` leaves its records beside the package, in a folder of any name.
        if own.stem == package and package in _recorded_in(own.parent, "RECORD"):
            return "user" if package in _recorded_in(own.parent, _FROM_SOURCE) else "index"
    return "user"


@functools.cache
def _recorded_in(folder: pathlib.Path, record: str) -> set[str]:
    """The packages that were installed there, of the distributions that have such a record."""
    packages = set()
    for path in folder.glob(f"*.dist-info/{record}"):
        distribution = importlib.metadata.Distribution.at(path.parent)
        # Conda's packages record the folder in which they were built.
        if record != _FROM_SOURCE or (distribution.read_text("INSTALLER") or "").strip() != "conda":
            packages |= {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
    return packages
