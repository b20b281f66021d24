"""`collect` and `iter_episodes`: running a policy for whole episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._data.values import as_numpy, itself
from vecenv._engine import Pool
from vecenv._policy.actor import Actor
from vecenv._policy.claims import Claim
from vecenv._policy.episode_stream import EpisodeStream
from vecenv._policy.episodes import Episode
from vecenv._policy.first_ready_loop import FirstReadyLoop
from vecenv._policy.goals import Finished, Quotas, Tasks
from vecenv._policy.lockstep_loop import LockStepLoop
from vecenv._policy.memory import checked_memory
from vecenv._policy.signature import signature_of
from vecenv._wording import not_a
from vecenv.envs._arguments import Options
from vecenv.envs._async_pool import AsyncPool
from vecenv.envs._rows import pool_of
from vecenv.envs._select import Selected
from vecenv.envs._sync import SyncVectorEnv
from vecenv.wrappers._torch import TorchWrapper, converter_of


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
    retries: int | None = None,
) -> list[Episode]:
    """Reset `envs`, and run `policy` in this process for whole episodes. `envs` stay open.

    Pass one of `n_episode`, `n_step` and `episode_seeds`. Any exception, Ctrl-C included, has the
    episodes that were finished before it in its attribute `episodes`.

    The policy is asked only about envs that need an action, so its batch varies in size. An env
    with no more to do rests. Only games, inner vector envs and other libraries' envs play on.

    Args:
        envs: A vector env with Gymnasium's API, a single env, or an `AsyncPool`.
        policy: Maps a batch of observations to a batch of actions. It may be `async def`.
        n_episode: Return this many episodes, in the order in which they ended. Each env's share
            is fixed beforehand, so short episodes are not favoured.
        n_step: The same, for enough episodes to hold this many steps.
        seed: For the first reset, with `n_episode` or `n_step`.
        progress: Whether to show a progress bar.
        episode_seeds: Return one episode for each seed, in this order. Envs from one and the same
            factory take the next seed when free; otherwise seed `k` goes to env `k % num_envs`.
            Normalising wrappers learn nothing meanwhile. This needs our own classes with one env
            to a row, with or without wrappers.
        options: With `episode_seeds`: the options of every reset, or a list of one for each seed.
        infos: Whether each episode keeps an info for every observation.
        episode_env_ids: With `episode_seeds`: for each seed, the env that must run it.
        memory: An array or tensor with a row per env, or a tuple or dict of them. The policy gets
            its envs' rows as `memory`, together with `starts`, and returns `(actions, memory)` or
            `(actions, memory, extras)`. It must clear the rows that `starts` marks itself.
        inputs: What else the policy gets by keyword: any of "starts", "infos" and "env_ids".
        extras: If True, the policy also returns a dict whose values have a row per observation.
            They are kept in `Episode.extras`.
        retries: With `episode_seeds` and restarts: how often a task whose env is lost is run again.
            It is then returned as far as it got, with `restarted` true. By default it is run
            again ten times, and then `RuntimeError` is raised.
    """
    finished: list[Finished] = []
    try:
        stream = iter_episodes(
            envs,
            policy,
            n_episode=n_episode,
            n_step=n_step,
            seed=seed,
            progress=progress,
            episode_seeds=episode_seeds,
            options=options,
            infos=infos,
            episode_env_ids=episode_env_ids,
            memory=memory,
            inputs=inputs,
            extras=extras,
            retries=retries,
        )
        while one := stream.next_finished():
            finished.append(one)
    except BaseException as error:
        vars(error)["episodes"] = _in_order(finished)
        raise
    return _in_order(finished)


def _in_order(finished: list[Finished]) -> list[Episode]:
    return [each.episode for each in sorted(finished, key=lambda each: each.rank)]


def iter_episodes(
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
    retries: int | None = None,
) -> EpisodeStream:
    """As `collect`, but it yields each episode as it ends, and keeps none.

    Use it with `for` or `async for`. The latter awaits the policy on your own event loop, which
    goes on while workers step the envs. If you leave the loop early, reset the envs before you
    step them again. Only one loop at a time can use the same envs.
    """
    if sum(amount is not None for amount in (n_episode, n_step, episode_seeds)) != 1:
        raise ValueError("Pass exactly one of `n_episode`, `n_step` and `episode_seeds`.")
    if episode_seeds is not None and seed is not None:
        raise ValueError("Pass `seed` only without `episode_seeds`, which seeds every episode.")
    for_tasks = {"options": options, "episode_env_ids": episode_env_ids, "retries": retries}
    for name, value in for_tasks.items():
        if episode_seeds is None and value is not None:
            raise ValueError(f"`{name}` goes only with `episode_seeds`.")
    signature = signature_of(policy, inputs, memory, extras)
    vector = envs if isinstance(envs, AsyncPool) else _as_vector(envs)
    pool, count = pool_of(vector), vector.num_envs
    if pool:
        pool.core.require_support("collect")
    goal: Quotas | Tasks
    if episode_seeds is not None:
        are_alike = bool(pool and pool.core.has_one_factory)
        goal = Tasks(episode_seeds, options, episode_env_ids, retries, count, are_alike)
        if not goal.is_met:
            _require_single_envs(vector, pool)
        if retries is not None and pool and not pool.core.recovery.survives_failures:
            raise ValueError(
                "`retries` needs envs that are rebuilt when they fail. Use a class with workers, "
                'and pass it `on_failure="restart"`.'
            )
    elif n_episode is not None:
        goal = Quotas("episode", n_episode, count)
    else:
        goal = Quotas("step", n_step or 0, count)
    converter = converter_of(vector)
    memory = checked_memory(memory, count)
    actor = Actor(policy, signature, memory, converter.infos if converter else itself)
    loop_class = FirstReadyLoop if isinstance(vector, AsyncPool) else LockStepLoop
    loop = loop_class(vector, pool, actor, goal, infos)
    return EpisodeStream(loop, Claim(envs), seed, progress)


def _require_single_envs(envs: Any, pool: Pool | None) -> None:
    if not pool:
        raise TypeError(
            "`episode_seeds` needs a single env or one of vecenv's own vector envs, "
            + not_a(getattr(envs, "unwrapped", envs))
        )
    if not pool.has_single_envs:
        raise ValueError(
            "`episode_seeds` gives each row a task of its own, but these rows share a game or an "
            "inner vector env, which resets as a whole."
        )


def _as_vector(env: Any) -> Any:
    if isinstance(env, Selected):
        raise TypeError(
            "`collect` needs a whole vector env, not `envs.select(ids)`. To use only some envs, "
            "pass `episode_seeds` with `episode_env_ids`: the others then rest."
        )
    if isinstance(env, VectorEnv) and hasattr(env, "single_observation_space"):
        return env
    if not hasattr(env, "step") or hasattr(env, "num_envs") or hasattr(env, "env_num"):
        raise TypeError(
            f"`collect` needs an env or a vector env with Gymnasium's API, {not_a(env)}"
        )
    converter = converter_of(env)
    member = _WithoutTensors(env) if converter else env
    envs = SyncVectorEnv[Any, Any]([lambda: member], autoreset_mode=AutoresetMode.DISABLED)
    return TorchWrapper(envs, converter.device, converter.reward_dtype) if converter else envs


class _WithoutTensors(Wrapper[Any, Any, Any, Any]):
    """Lets a single env under a TorchWrapper be a member of a vector env, which holds arrays."""

    def reset(self, **keywords: Any) -> Any:
        return as_numpy(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return as_numpy(self.env.step(action))
