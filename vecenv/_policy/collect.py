"""`collect`: running a policy for whole episodes."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._data.values import as_numpy, itself
from vecenv._engine import AsyncState
from vecenv._policy.actor import Actor
from vecenv._policy.chosen_envs import FirstReady, InLockStep
from vecenv._policy.episodes import Episode
from vecenv._policy.goals import Quotas, Tasks
from vecenv._policy.run import Run
from vecenv._policy.signature import checked_memory, is_async_policy, signature_of
from vecenv._policy.whole_batches import WholeBatches
from vecenv._wording import not_a
from vecenv.envs._arguments import Options
from vecenv.envs._async_pool import AsyncPool
from vecenv.envs._attributes import learning_wrappers
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.wrappers._torch import TorchWrapper, torch_layer

_warned_of: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def collect(
    envs: Any,
    policy: Callable[..., Any],
    *,
    n_episode: int | None = None,
    n_step: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    episode_seeds: Iterable[int] | None = None,
    options: Options = None,
    infos: bool = False,
    episode_env_ids: Iterable[int] | None = None,
    memory: Any = None,
    inputs: Iterable[str] | None = None,
    extras: bool = False,
) -> list[Episode]:
    """Reset `envs`, and run `policy` in this process for whole episodes. `envs` stay open.

    Pass one of `n_episode`, `n_step` and `episode_seeds`. Any exception, Ctrl-C included, has the
    episodes that were finished before it in its attribute `episodes`.

    By default the policy is asked about every row in every step. With any of the last four
    keywords, or an async policy, it is asked only about envs that need an action, and envs with no
    more to do are not stepped. A vector wrapper, a game or another library's vector env must step
    all its rows, so there such envs play on.

    Args:
        envs: A vector env with Gymnasium's API, a single env, or an `AsyncPool`.
        policy: Maps a batch of observations to a batch of actions. It may be `async def`.
        n_episode: Return this many episodes, in the order in which they ended. Each env's share
            is fixed beforehand, so short episodes are not favoured.
        n_step: The same, for enough episodes to hold this many steps.
        seed: For the first reset, with `n_episode` or `n_step`.
        progress: Whether to show a progress bar.
        episode_seeds: Return one episode for each seed, in this order. An env takes the next seed
            when it is free. If its env is lost, an episode is run again, up to ten times. This
            needs our own classes with one env to a row, with or without wrappers.
        options: With `episode_seeds`: the options of every reset, or a list of one for each seed.
        infos: Whether each episode keeps an info for every observation.
        episode_env_ids: With `episode_seeds`: for each seed, the env that must run it.
        memory: An array or tensor with a row per env, or a tuple or dict of them. The policy gets
            its envs' rows as `memory`, together with `starts`, and returns `(actions, memory)` or
            `(actions, memory, extras)`. It must clear the rows that `starts` marks itself.
        inputs: What else the policy gets by keyword: any of "starts", "infos" and "env_ids".
        extras: If True, the policy also returns a dict whose values have a row per observation.
            They are kept in `Episode.extras`.
    """
    from tqdm import tqdm

    goal: Quotas | Tasks | None = None
    try:
        if sum(amount is not None for amount in (n_episode, n_step, episode_seeds)) != 1:
            raise ValueError("Pass exactly one of `n_episode`, `n_step` and `episode_seeds`.")
        if (options if episode_seeds is None else seed) is not None:
            raise ValueError("`options` goes only with `episode_seeds`, and `seed` only without.")
        if episode_seeds is None and episode_env_ids is not None:
            raise ValueError("`episode_env_ids` goes only with `episode_seeds`.")
        signature = signature_of(policy, inputs, memory, extras)
        vector = envs if isinstance(envs, AsyncPool) else _as_vector(envs)
        if episode_seeds is not None:
            goal = Tasks(episode_seeds, options, episode_env_ids, vector.num_envs)
        elif n_episode is not None:
            goal = Quotas("episode", n_episode, vector.num_envs)
        else:
            goal = Quotas("step", n_step or 0, vector.num_envs)
        if isinstance(goal, Tasks) and not goal.is_met:
            _require_single_envs(getattr(vector, "unwrapped", vector))
            _warn_of_learning(vector, envs)
        torch = torch_layer(vector)
        memory = checked_memory(memory, vector.num_envs)
        actor = Actor(
            policy, signature, memory, vector.num_envs, torch._convert_infos if torch else itself
        )
        has_keyword = any(each is not None for each in (episode_env_ids, memory, inputs)) or extras
        asks_about_all = not (has_keyword or is_async_policy(policy))
        with tqdm(total=goal.total, unit=goal.unit, disable=not progress) as bar:
            loop = _loop_for(vector, asks_about_all)
            if not goal.is_met:
                loop(vector, actor, goal, infos, asks_about_all, bar.update).run(seed)
        return goal.episodes
    except BaseException as error:
        vars(error)["episodes"] = goal.episodes if goal else []
        raise


def _loop_for(envs: Any, asks_about_all: bool) -> type[Run]:
    if isinstance(envs, AsyncPool):
        return FirstReady
    methods = ("reset", "reset_async", "reset_wait", "step", "step_async", "step_wait")
    # A subclass's own method is in the way as much as a wrapper's.
    is_bare = all(
        getattr(type(envs), name, None) is getattr(PoolVectorEnv, name) for name in methods
    )
    can_choose = is_bare and envs._pool.has_single_envs
    return InLockStep if can_choose and not asks_about_all else WholeBatches


def _warn_of_learning(vector: Any, given: Any) -> None:
    if id(given) in _warned_of:
        return
    pool, names = getattr(vector, "unwrapped", vector)._pool, learning_wrappers(vector)
    if not names and pool.core.has_normalisers and pool.state is AsyncState.DEFAULT:
        names = [name for own in pool.calls.call_all(learning_wrappers) for name in own]
    if names:
        _warned_of[id(given)] = given
        warnings.warn(
            f"{names[0]} is still learning, so these episodes depend on their order and on the "
            "number of envs. Set its `update_running_mean` to False first.",
            stacklevel=3,
        )


def _require_single_envs(core: Any) -> None:
    if not isinstance(core, PoolVectorEnv | AsyncPool):
        raise TypeError(
            f"`episode_seeds` needs a single env or one of vecenv's own vector envs, {not_a(core)}"
        )
    if not core._pool.has_single_envs:
        raise ValueError(
            "`episode_seeds` gives each row a task of its own, but these rows share a game or an "
            "inner vector env, which resets as a whole."
        )


def _as_vector(env: Any) -> Any:
    if isinstance(env, VectorEnv) and hasattr(env, "single_observation_space"):
        return env
    if not hasattr(env, "step") or hasattr(env, "num_envs") or hasattr(env, "env_num"):
        raise TypeError(
            f"`collect` needs an env or a vector env with Gymnasium's API, {not_a(env)}"
        )
    torch = torch_layer(env)
    member = _WithoutTensors(env) if torch else env
    envs = SyncVectorEnv[Any, Any]([lambda: member], autoreset_mode=AutoresetMode.DISABLED)
    return TorchWrapper(envs, torch.device, torch.reward_dtype) if torch else envs


class _WithoutTensors(Wrapper[Any, Any, Any, Any]):
    """Lets a single env under a TorchWrapper be a member of a vector env, which holds arrays."""

    def reset(self, **keywords: Any) -> Any:
        return as_numpy(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return as_numpy(self.env.step(action))
