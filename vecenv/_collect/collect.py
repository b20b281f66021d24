"""`collect`: running a policy for whole episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._collect.episodes import Episode
from vecenv._collect.goals import Quotas, Tasks
from vecenv._collect.recorder import Batch, Recorder
from vecenv._data.values import Array, as_numpy
from vecenv._engine import Keywords
from vecenv._wording import not_a
from vecenv.envs._arguments import Options
from vecenv.envs._async_pool import AsyncPool
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._infos import row_infos
from vecenv.envs._rows import RowTracker
from vecenv.envs._sync import SyncVectorEnv
from vecenv.wrappers._torch import TorchWrapper, torch_layer

_GAMES_TO_WAIT_FOR_AN_AGENT = 100


def collect(
    envs: Any,
    policy: Callable[[Any], Any],
    *,
    n_episode: int | None = None,
    n_step: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    episode_seeds: Iterable[int] | None = None,
    options: Options = None,
    infos: bool = False,
) -> list[Episode]:
    """Reset `envs`, and run `policy` for whole episodes. Pass one of three amounts.

    `n_episode` episodes, or enough to hold `n_step` steps, come in the order in which they ended.
    Each env's quota is fixed beforehand, so short episodes are not favoured. `episode_seeds` gives
    one episode for each seed, in that order, whatever the number of envs; `options` is then one
    dict, or one for each seed.

    `policy` maps a batch of observations to a batch of actions. A single env is a vector of one,
    and an `AsyncPool` gives batches of up to its `batch_size`. With `infos`, episodes keep an info
    for each observation. Episodes hold NumPy arrays, and `envs` stay open.
    """
    from tqdm import tqdm

    if sum(amount is not None for amount in (n_episode, n_step, episode_seeds)) != 1:
        raise ValueError("Pass exactly one of `n_episode`, `n_step` and `episode_seeds`.")
    if (options if episode_seeds is None else seed) is not None:
        raise ValueError("`options` goes only with `episode_seeds`, and `seed` only without.")
    envs = envs if isinstance(envs, AsyncPool) else _as_vector(envs)
    goal: Quotas | Tasks
    if episode_seeds is not None:
        goal = Tasks(episode_seeds, options)
    elif n_episode is not None:
        goal = Quotas("episode", n_episode, envs.num_envs)
    else:
        goal = Quotas("step", n_step or 0, envs.num_envs)
    with tqdm(total=goal.total, unit=goal.unit, disable=not progress) as bar:
        run = _Run(envs, policy, goal, Recorder(envs, infos), bar.update)
        if not goal.is_met:
            run.first_ready(seed) if isinstance(envs, AsyncPool) else run.lock_step(seed)
    return goal.episodes


class _Run:
    def __init__(
        self,
        envs: Any,
        policy: Callable[[Any], Any],
        goal: Quotas | Tasks,
        recorder: Recorder,
        progress: Callable[[int], Any],
    ) -> None:
        self._envs, self._policy, self._goal = envs, policy, goal
        self._recorder, self._progress = recorder, progress
        self._everyone, self._core = range(envs.num_envs), getattr(envs, "unwrapped", envs)

    def _note_results(self, batch: Batch, *results: Any, lost: Iterable[int]) -> None:
        """`results` are the rewards and the two flags."""
        goal, lost = self._goal, set(lost)
        unbegun = lost - self._recorder.running.keys()
        for episode in self._recorder.note_results(batch, *results, lost):  # type: ignore[call-arg]
            goal.accept(episode, self._progress)
        for env_id in unbegun:
            if isinstance(goal, Tasks) and goal.wants(env_id):
                goal.take_back(env_id)

    def _begin(self, env_ids: Iterable[int], batch: Batch) -> None:
        for env_id in env_ids:
            if env_id not in self._recorder.running and self._goal.wants(env_id):
                self._recorder.begin(env_id, batch, self._goal.seed_of(env_id))

    def _first_reset(self, seed: int | None) -> Keywords:
        """What to call `reset` with. Spare envs repeat the first task, as theirs may need one."""
        if not isinstance(self._goal, Tasks):
            return {"seed": seed}
        given = self._goal.hand_out(self._everyone)
        tasks = [given.get(env_id, given[0]) for env_id in self._everyone]
        options = [task["options"] for task in tasks]
        is_shared = all(own is options[0] for own in options)
        return {
            "seed": [task["seed"] for task in tasks],
            "options": options[0] if is_shared else options,
        }

    def lock_step(self, seed: int | None) -> None:
        envs, goal, recorder, everyone = self._envs, self._goal, self._recorder, self._everyone
        core, rows = self._core, RowTracker.of(envs)
        if isinstance(goal, Tasks):
            _require_single_envs(core)
        observations, infos = envs.reset(**self._first_reset(seed))
        rows.after_reset(None, infos)
        batch = Batch(recorder, everyone, observations, infos)
        self._begin(np.flatnonzero(rows.playing).tolist(), batch)
        if rows.mode is AutoresetMode.SAME_STEP:
            self._cover_autoresets(everyone)
        has_played, endings = rows.playing.copy(), np.zeros(len(everyone), int)
        while True:
            actions = self._policy(observations)
            recorder.note_actions(everyone, actions)
            observations, rewards, *flags, infos = envs.step(actions)
            terminated, truncated = map(as_numpy, flags)
            done = np.logical_or(terminated, truncated)
            endings += rows.after_step(done, infos) & done
            batch = Batch(recorder, everyone, observations, infos)
            lost = getattr(core, "_lost_rows", ())
            self._note_results(batch, rewards, terminated, truncated, lost=lost)
            if goal.is_met:
                return self._cover_autoresets(everyone, covered=False)
            self._begin(np.flatnonzero(rows.playing).tolist(), batch)
            if done.any():
                observations = self._after_endings(done, rows, observations)
            has_played |= rows.playing
            if isinstance(goal, Quotas) and endings.max() > _GAMES_TO_WAIT_FOR_AN_AGENT:
                absent = np.flatnonzero(goal.left > 0).tolist()
                if not has_played[absent].any():
                    raise RuntimeError(f"The agents of rows {absent} never enter the game.")

    def _after_endings(self, done: Array, rows: RowTracker, observations: Any) -> Any:
        """Start the next episodes, in the way that the mode's vector wrappers expect."""
        goal, unreset = self._goal, done.copy()
        ended = np.flatnonzero(done).tolist()
        given = goal.hand_out(ended) if isinstance(goal, Tasks) else {}
        if rows.mode is AutoresetMode.NEXT_STEP:
            self._cover_autoresets([env_id for env_id in ended if env_id not in given])
            if given:
                self._core._pool.set_next_reset(given)
            return observations
        for env_id, task in given.items():
            mask = np.arange(len(done)) == env_id
            seeds = [task["seed"] if is_reset else None for is_reset in mask]
            observations = self._reset(mask, rows, task["options"], seed=seeds)
            unreset[env_id] = False
        if rows.mode is AutoresetMode.DISABLED and unreset.any():
            observations = self._reset(unreset, rows, self._spare_options)
        elif rows.mode is AutoresetMode.SAME_STEP:
            self._cover_autoresets(ended)
        return observations

    def _cover_autoresets(self, env_ids: Sequence[int], covered: bool = True) -> None:
        """An autoreset that begins no task still gets options, as the env may need some."""
        if env_ids and self._spare_options is not None:
            keywords = {"options": self._spare_options} if covered else {}
            self._core._pool.set_next_reset(dict.fromkeys(env_ids, keywords))

    @property
    def _spare_options(self) -> Any:
        return self._goal.first_options if isinstance(self._goal, Tasks) else None

    def _reset(self, mask: Array, rows: RowTracker, options: Any, **seed: Any) -> Any:
        options = {**(options or {}), "reset_mask": mask.copy()}
        observations, infos = self._envs.reset(options=options, **seed)
        begun = np.flatnonzero(rows.after_reset(mask, infos)).tolist()
        self._begin(begun, Batch(self._recorder, self._everyone, observations, infos))
        return observations

    def first_ready(self, seed: int | None) -> None:
        """An env that has no more to do is left idle."""
        front, goal, recorder = self._envs, self._goal, self._recorder
        pool, same_step = front._pool, front.autoreset_mode is AutoresetMode.SAME_STEP
        front.async_reset(**self._first_reset(seed))
        while not goal.is_met:
            result = pool.receive(1, front.batch_size, None)
            ids, flags = result.rows, (result.terminated, result.truncated)
            batch = Batch(recorder, ids, result.observations, row_infos(result))
            self._note_results(batch, result.rewards, *flags, lost=result.restarted)
            done = (result.terminated | result.truncated).tolist()
            fresh = [i for i in ids if same_step and i not in recorder.running and goal.wants(i)]
            self._begin(
                (i for i, over in zip(ids, done, strict=True) if same_step or not over), batch
            )
            going_on = [place for place, env_id in enumerate(ids) if goal.wants(env_id)]
            self._cover_autoresets(fresh)
            if isinstance(goal, Tasks) and (given := goal.hand_out(ids)):
                pool.send_reset(given, drops_all=False)
            if going_on:
                stepping = [ids[place] for place in going_on]
                actions = self._policy(batch.observations_at(going_on))
                recorder.note_actions(stepping, actions)
                front.send(as_numpy(actions), stepping)
        front.drain()


def _require_single_envs(core: Any) -> None:
    if not isinstance(core, PoolVectorEnv):
        raise TypeError(
            f"`episode_seeds` needs a single env or one of vecenv's own vector envs, {not_a(core)}"
        )
    if not core._pool.config.dialect.kind.has_one_row:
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
    def reset(self, **keywords: Any) -> Any:
        return as_numpy(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return as_numpy(self.env.step(action))
