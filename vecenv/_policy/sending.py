"""Pickling a policy for worker processes, with the caller's present values of all that it reads.

The bytes are a series of pickles that share one memo, so that an object which several of them hold
is one object in the worker too: the policy, then a `(place, value)` for each variable, and last a
`Trailer`. `policy_copy` reads them.
"""

from __future__ import annotations

import enum
import functools
import importlib
import io
import itertools
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vecenv import _generators as generators
from vecenv._engine import Pool
from vecenv._engine.exceptions import transfer_error
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import ClassKeeper, reduce_count
from vecenv._policy import torch_networks
from vecenv._policy.caches import reduce_cached
from vecenv._policy.policy_copy import Trailer, Unsent, parts_of
from vecenv._policy.variables import Place, PolicyVariables, cells_of, name_of
from vecenv._policy.wrapped import users_policy
from vecenv._reach import objects
from vecenv._reach.modules import is_importable
from vecenv._reach.users_code import UsersCode, module_of
from vecenv._script import with_nested_code

_SWITCHES = (bool, int, float, str, type(None))
_serial_numbers = itertools.count()


class PickledPolicy(NamedTuple):
    data: bytes
    outline: int
    """A hash of its code and its plain values, such as a network's `training`, but of no array.

    While that stays the same, the policy need not be tested for state again.
    """


def pickle_policy(
    policy: Any, env_modules: Iterable[str], workers_environ: Mapping[str, str] | None
) -> PickledPolicy:
    """`workers_environ` is the environment with which the workers started, if we know that."""
    modules = [*_modules_that_define(users_policy(policy)), *env_modules]
    users_code = UsersCode(sys.modules[name] for name in modules if name in sys.modules)
    unsent: dict[Place, Unsent | None] = {}  # With None, each worker keeps its own value.
    while True:
        pickler = _PolicyPickler(users_code)
        try:
            pickler.dump(policy)
        except Exception as error:
            pass_on_interrupt(error)
            problem = _explain("policy", users_policy(policy), users_code)
            raise transfer_error(f"{problem} The cause", error) from error
        errors = pickler.dump_variables(unsent)
        if not errors:
            return pickler.finish(workers_environ)
        # The policy may never use those variables. But a failed dump has spoilt the bytes, so we
        # start again with stand-ins for them.
        for place, failure in errors.items():
            owner, name = place
            if place in unsent:  # It is the variable's class or function that cannot be pickled.
                raise transfer_error("The policy cannot be pickled for the workers", failure)
            is_in_definition = name in ("__defaults__", "__kwdefaults__", *cells_of(owner))
            if is_in_definition or _is_from_an_index(owner):
                unsent[place] = None
            else:
                problem = _explain(name_of(place), pickler.variables.values[place], users_code)
                unsent[place] = Unsent(f"{problem} The cause: {failure}")


def _is_from_an_index(owner: Any) -> bool:
    """Whether it is in a package that counts only because it defines the policy or an env.

    That may well be a library, whose handles and caches the user could not rearrange for us.
    """
    return not UsersCode().has_module(owner if isinstance(owner, str) else module_of(owner))


def _modules_that_define(policy: Any) -> list[Any]:
    """Those of its function and its class. A base class is more likely a large framework's."""
    if isinstance(policy, functools.partial):
        return _modules_that_define(policy.func)
    if isinstance(policy, types.MethodType):
        owner = policy.__self__ if isinstance(policy.__self__, type) else type(policy.__self__)
        return [module_of(owner), *_modules_that_define(policy.__func__)]
    if (decorated := getattr(policy, "__dict__", {}).get("__wrapped__")) is not None:
        return _modules_that_define(decorated)
    if isinstance(policy, types.FunctionType):
        return [module_of(policy)]
    return [module_of(type(policy)), module_of(type(policy).__call__)]


class _NamedModule:
    """Stands for a module of which the code uses only the attributes that it names."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)


def _by_name(value: Any) -> Any:
    """Hides a module from `reducer_override`, which would send all of its variables."""
    if issubclass(type(value), types.ModuleType) and sys.modules.get(module_of(value)) is value:
        return _NamedModule(module_of(value))
    return value


class _PolicyPickler(ClassKeeper):
    """One attempt at pickling a policy and its variables."""

    def __init__(self, users_code: UsersCode) -> None:
        self._bytes = io.BytesIO()
        super().__init__(file=self._bytes)
        self.variables = PolicyVariables(users_code)
        self._outline: list[Any] = []
        self._generators: list[Any] = []

    def dump_variables(self, unsent: dict[Place, Unsent | None]) -> dict[Place, Exception]:
        """Dump all that the code so far can read. Returns the errors of those that failed."""
        errors, done = {}, 0
        while found := list(self.variables.values.items())[done:]:  # Each may lead to more.
            done += len(found)
            for place, value in found:
                try:
                    if place not in unsent:
                        self.dump((place, _by_name(value)))
                    elif unsent[place] is not None:
                        self.dump((place, unsent[place]))
                except Exception as error:
                    pass_on_interrupt(error)
                    errors[place] = error
        return errors

    def finish(self, workers_environ: Mapping[str, str] | None) -> PickledPolicy:
        environ = self._environ(workers_environ) if self.variables.reads_environ else {}
        code = self.variables.code.values()
        outline = hash((*self._outline, *map(_outline_of_code, code), *environ.items()))
        classes = [each for each in code if isinstance(each, type) and self._is_users(each)]
        self.dump(Trailer(self._generators, next(_serial_numbers), classes, environ))
        return PickledPolicy(self._bytes.getvalue(), outline)

    def _is_users(self, code: Any) -> bool:
        return self.variables.users_code.defines(code)

    def _environ(self, workers: Mapping[str, str] | None) -> dict[str, str | None]:
        """The environment variables to set in a worker, with None for those to unset."""
        if workers is not None:
            names = workers.keys() | os.environ.keys()
            return {
                n: os.environ.get(n) for n in sorted(names) if os.environ.get(n) != workers.get(n)
            }
        # Another machine keeps its own, and gets none of our secrets that the policy does not name.
        texts = {text for text in self._outline if type(text) is str}
        for each in self.variables.code.values():
            code = each.__code__ if type(each) is types.FunctionType else each
            if type(code) is types.CodeType:
                for inner in with_nested_code(code):
                    texts.update(text for text in inner.co_consts if type(text) is str)
        return {name: os.environ[name] for name in sorted(texts.intersection(os.environ))}

    def persistent_id(self, value: Any) -> None:
        """Pickle shows this method every value, even the numbers that `reducer_override` misses."""
        if type(value) in _SWITCHES:
            self._outline.append(value)
        elif issubclass(type(value), enum.Enum):
            self._outline.append(value.name)

    def reducer_override(self, value: Any) -> Any:
        if objects.is_code(value):
            return self._reduce_code(value)
        if type(value) is objects.CACHED and self._is_users(value):
            if is_importable(value):
                self.variables.look_inside(value)
            return reduce_cached(value, may_refuse=not _is_from_an_index(value))
        if value is os.environ:
            self.variables.reads_environ = True
            return getattr, (os, "environ")
        if issubclass(type(value), Pool):
            raise TypeError("a vector env cannot be sent to a worker")
        if torch_networks.is_torchscript(value):
            reduction = torch_networks.reduce_torchscript(value)
            self._outline.append(reduction[1])  # Its switches are hidden in these bytes.
            return reduction
        if generators.is_generator(value) and not generators.global_source(value):
            self._generators.append(value)
        return (
            generators.reduce_global(value)
            or reduce_count(value)
            or torch_networks.reduce_parametrized(value)
            or super().reducer_override(value)
        )

    def _reduce_code(self, code: Any) -> Any:
        if type(code) is not types.CodeType:
            self.variables.meet(code)
        reduction = super().reducer_override(code)
        if type(code) is types.FunctionType and reduction is not NotImplemented:
            # cloudpickle sends it by value. We know which attributes it names in its modules.
            _, _, (_, state), *_ = reduction
            state["__globals__"] = {n: _by_name(v) for n, v in state["__globals__"].items()}
            state["_cloudpickle_submodules"] = [*map(_by_name, state["_cloudpickle_submodules"])]
        return reduction


def _outline_of_code(code: Any) -> Any:
    if type(code) is types.FunctionType:
        return code.__code__
    return code if type(code) is types.CodeType else objects.name_of_code(code)


def _explain(name: str, value: Any, users_code: UsersCode) -> str:
    """Follows the first part that cannot be pickled down to the one that is at fault."""
    path: objects.Path = (name,)
    seen = set()
    while contents := parts_of(value):
        if _is_sb3_model(value):
            return (
                "The policy cannot be pickled for the workers, because it holds a whole SB3 model "
                "with its envs. Give it only the network: set `network = model.policy`, and call "
                "`network.predict` in place of `model.predict`."
            )
        seen.add(id(value))
        for step, part in objects.parts(value, contents):
            if id(part) not in seen and not _can_be_pickled(part, users_code):
                path, value = (*path, step), part
                break
        else:
            break
    if type(value) is objects.CACHED and value.cache_info().currsize:
        return (
            f"The policy cannot be pickled for the workers, because of `{value.__name__}` or a "
            f"result in its cache. Call `{value.__name__}.cache_clear()` before `rollout`, so that "
            "each worker makes its own results."
        )
    culprit = objects.name_path(tuple(step for step in path if step != "__self__"))
    if culprit == "policy":
        return "The policy cannot be pickled for the workers. Use `collect`, which needs no copy."
    return (
        f"The policy cannot be pickled for the workers, because of `{culprit}`. Keep that apart "
        "from what the policy uses, or use `collect`."
    )


def _is_sb3_model(value: Any) -> bool:
    base_class = sys.modules.get("stable_baselines3.common.base_class")
    return base_class is not None and issubclass(type(value), base_class.BaseAlgorithm)


def _can_be_pickled(value: Any, users_code: UsersCode) -> bool:
    try:
        _PolicyPickler(users_code).dump(value)
    except Exception as error:
        pass_on_interrupt(error)
        return False
    return True
