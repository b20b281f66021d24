"""`make_vec`: a vector env from a registered id."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium import Env, VectorizeMode
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from vecenv._data.values import MOST_ITEMS, listed
from vecenv._engine import is_async
from vecenv._wording import OWN_FACTORIES
from vecenv.envs._async import AsyncVectorEnv, SharedMemoryVectorEnv
from vecenv.envs._ray import RayVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.envs._thread import ThreadVectorEnv

Wrappers = Sequence[Callable[[Env[Any, Any]], Env[Any, Any]]]

_CLASSES: dict[str, Any] = {
    "sync": SyncVectorEnv,
    "async": AsyncVectorEnv,
    "shared_memory": SharedMemoryVectorEnv,
    "thread": ThreadVectorEnv,
    "ray": RayVectorEnv,
}
_MODES = [*_CLASSES, "auto", "vector_entry_point"]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = None,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """Like `gymnasium.make_vec`, with more modes: "shared_memory", "thread", "ray", "auto".

    Args:
        id: A registered id, or its spec.
        num_envs: How many envs to build.
        vectorization_mode: "sync", "async", "shared_memory", "thread", "ray", "auto" or
            "vector_entry_point". With none, an env's own vector class wins, and else "sync".
            "auto" times throwaway envs for a moment; the result's `spec.kwargs` holds its choice.
        vector_kwargs: For the vector env's class, such as `num_workers`. They need a named mode.
        wrappers: Functions that each wrap one env.
        kwargs: For each env.
    """
    spec = copy.deepcopy(find_spec(id))
    # The spec of a vector env remembers these four, so that it can be made again.
    env_kwargs, spec.kwargs = {**spec.kwargs, **kwargs}, {}
    num_envs = env_kwargs.pop("num_envs", num_envs)
    mode = env_kwargs.pop("vectorization_mode", vectorization_mode)
    vector_kwargs = env_kwargs.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = env_kwargs.pop("wrappers", wrappers) or []
    if not hasattr(num_envs, "__index__"):
        raise TypeError(f"`num_envs` must be an integer, got {num_envs!r}.")
    if callable(wrappers):
        raise TypeError(f"`wrappers` must be a list, so pass `[{wrappers!r}]`.")

    if mode is None:
        mode = "sync" if spec.vector_entry_point is None else "vector_entry_point"
    mode = mode.value if isinstance(mode, VectorizeMode) else mode
    if mode not in _MODES:
        raise ValueError(f"Invalid vectorization mode: {mode!r}, valid modes: {_MODES}")
    if mode == "vector_entry_point":
        return gymnasium.make_vec(spec, num_envs, mode, vector_kwargs, wrappers, **env_kwargs)
    if spec.entry_point is None:
        raise gymnasium.error.Error(
            f"Cannot vectorize {spec.id}: it has no entry point. If it has a vector class, "
            f"leave out the mode, or {OWN_FACTORIES}"
        )

    factory = functools.partial(_make_env, spec, env_kwargs, wrappers)
    env_fns = listed(itertools.repeat(factory, min(num_envs, MOST_ITEMS + 1)), "envs")
    if mode == "auto":
        from vecenv._measure.auto import choose_backend

        mode, vector_kwargs = choose_backend(env_fns, vector_kwargs)
    envs: VectorEnv[Any, Any, Any] = _CLASSES[mode](env_fns, **vector_kwargs)
    remembered = {
        "num_envs": num_envs if num_envs != 1 else None,
        "vectorization_mode": mode,
        "vector_kwargs": vector_kwargs,
        "wrappers": wrappers,
    }
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs = {**env_kwargs, **{key: value for key, value in remembered.items() if value}}
    return envs


def _make_env(spec: EnvSpec, keywords: dict[str, Any], wrappers: Wrappers) -> Env[Any, Any]:
    env = gymnasium.make(spec, **keywords)
    # These two only check the env's use, and cannot await.
    while isinstance(env, OrderEnforcing | PassiveEnvChecker) and is_async(env.unwrapped):
        env = env.env
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def find_spec(env_id: str | EnvSpec) -> EnvSpec:
    """Reads an id as `gymnasium.make` does: it imports `module:`, and defaults to the latest."""
    if isinstance(env_id, EnvSpec):
        return env_id
    if not isinstance(env_id, str):
        raise gymnasium.error.Error(f"Invalid id type: {type(env_id)}. Expected `str` or `EnvSpec`")
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    namespace, bare_name, version = registration.parse_env_id(name)
    latest = registration.find_highest_version(namespace, bare_name)
    if latest is not None and version is None:
        name = registration.get_env_id(namespace, bare_name, latest)
        gymnasium.logger.warn(f"Using the latest version, `{name}`, for `{env_id}`.")
    elif (
        latest is not None
        and version is not None
        and version < latest
        and name in gymnasium.registry
    ):
        gymnasium.logger.deprecation(f"{name} is out of date; there is a version v{latest}.")
    return gymnasium.spec(name)
