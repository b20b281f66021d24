"""`collect`: running a policy for whole episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._engine.layout import Layout
from vecenv._engine.values import Array, as_numpy, is_count, object_array, snapshot
from vecenv._episodes import Episode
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
) -> list[Episode]:
    """Reset `envs`, and run `policy` for `n_episode` episodes, or enough to hold `n_step` steps.

    Each env's quota is fixed beforehand, so short episodes are not favoured. `policy` maps a batch
    of observations to a batch of actions; a single env is treated as a vector of one. Episodes hold
    NumPy arrays, come in the order in which they ended, and leave `envs` open.
    """
    from tqdm import tqdm

    if (n_episode is None) == (n_step is None):
        raise ValueError("Pass exactly one of `n_episode` and `n_step`.")
    unit, total = ("step", n_step) if n_episode is None else ("episode", n_episode)
    if total is None or not is_count(total):
        raise ValueError(f"`n_{unit}` must be a positive integer, got {total!r}.")
    envs = _as_vector(envs)
    rows = RowTracker.of(envs)
    recorder = _Recorder(envs)
    quotas = total // envs.num_envs + (np.arange(envs.num_envs) < total % envs.num_envs)
    endings = np.zeros(envs.num_envs, int)
    episodes: list[Episode] = []

    observations, infos = envs.reset(seed=seed)
    rows.after_reset(None, infos)
    has_played = rows.playing.copy()
    with tqdm(total=total, unit=unit, disable=not progress) as bar:
        while True:
            recorder.begin(rows.playing & (quotas > 0), observations)
            actions = policy(observations)
            recorder.note_actions(actions)
            observations, rewards, terminated, truncated, infos = envs.step(actions)
            terminated, truncated = as_numpy(terminated), as_numpy(truncated)
            done = np.logical_or(terminated, truncated)
            endings += rows.after_step(done, infos) & done
            for episode in recorder.note_results(
                observations, rewards, terminated, truncated, infos
            ):
                amount = len(episode) if unit == "step" else 1
                bar.update(min(amount, int(quotas[episode.env_id])))
                quotas[episode.env_id] -= amount
                episodes.append(episode)
            if not (quotas > 0).any():
                return episodes
            if rows.mode is AutoresetMode.DISABLED and done.any():
                observations, infos = envs.reset(options={"reset_mask": done.copy()})
                rows.after_reset(done, infos)
            has_played |= rows.playing
            if endings.max() > _GAMES_TO_WAIT_FOR_AN_AGENT and not has_played[quotas > 0].any():
                absent = np.flatnonzero(quotas > 0).tolist()
                raise RuntimeError(f"The agents of rows {absent} never enter the game.")


def _as_vector(env: Any) -> Any:
    if isinstance(env, VectorEnv) and hasattr(env, "single_observation_space"):
        return env
    if not hasattr(env, "step") or hasattr(env, "num_envs") or hasattr(env, "env_num"):
        kind = f"{type(env).__module__}.{type(env).__name__}"
        raise TypeError(f"`collect` needs an env or a vector env with Gymnasium's API, not {kind}.")
    torch = torch_layer(env)
    member = _WithoutTensors(env) if torch else env
    envs = SyncVectorEnv[Any, Any]([lambda: member], autoreset_mode=AutoresetMode.DISABLED)
    return TorchWrapper(envs, torch.device, torch.reward_dtype) if torch else envs


class _WithoutTensors(Wrapper[Any, Any, Any, Any]):
    def reset(self, **keywords: Any) -> Any:
        return as_numpy(self.env.reset(**keywords))

    def step(self, action: Any) -> Any:
        return as_numpy(self.env.step(action))


class _Recorder:
    """The episodes under way, as lists of each step's leaves."""

    def __init__(self, envs: Any) -> None:
        self._count = envs.num_envs
        self._spaces = envs.single_observation_space, envs.single_action_space
        self._layouts = [Layout(space) for space in self._spaces]
        self._same_step = RowTracker.of(envs).mode is AutoresetMode.SAME_STEP
        self._running: dict[int, tuple[list[Any], list[Any], list[float]]] = {}

    def _observed(self, observations: Any) -> list[Array]:
        return self._layouts[0].columns(as_numpy(observations), self._count, "observations")

    def begin(self, wanted: Array, observations: Any) -> None:
        if new := [row for row in np.flatnonzero(wanted).tolist() if row not in self._running]:
            columns = self._observed(observations)
            self._running.update({row: ([_leaves(columns, row)], [], []) for row in new})

    def note_actions(self, actions: Any) -> None:
        columns = self._layouts[1].columns(as_numpy(actions), self._count)
        for row, (_, taken, _) in self._running.items():
            taken.append(_leaves(columns, row))

    def note_results(
        self, observations: Any, rewards: Any, terminated: Array, truncated: Array, infos: Any
    ) -> list[Episode]:
        columns, rewards, finished = self._observed(observations), as_numpy(rewards), []
        for row in sorted(self._running):
            seen, taken, earned = self._running[row]
            done = terminated[row] or truncated[row]
            restarted = bool(truncated[row] and _info(infos, row, "restarted"))
            if restarted:
                taken.pop()  # That step never finished: its result only reports the loss.
            else:
                earned.append(float(rewards[row]))
                is_reset = done and self._same_step
                seen.append(self._final(infos, row, columns) if is_reset else _leaves(columns, row))
            if done:
                del self._running[row]
            if done and taken:
                observed, acted = map(_stack, self._layouts, (seen, taken))
                ending = bool(terminated[row]), bool(truncated[row]), restarted
                finished.append(
                    Episode(observed, acted, np.array(earned), *ending, row, *self._spaces)
                )
        return finished

    def _final(self, infos: Any, row: int, columns: list[Array]) -> list[Any]:
        final = _info(infos, row, "final_obs")
        leaves = self._layouts[0].leaves
        parts = [leaf.pick(as_numpy(final), "final_obs", f"env {row}") for leaf in leaves]
        return [
            np.array(part, column.dtype) if leaf.is_array else snapshot(part)
            for leaf, part, column in zip(leaves, parts, columns, strict=True)
        ]


def _info(infos: Any, row: int, key: str) -> Any:
    if not isinstance(infos, dict):  # Behind Gymnasium's DictInfoToList.
        return infos[row].get(key)
    return infos[key][row] if key in infos else None


def _leaves(columns: list[Array], row: int) -> list[Any]:
    # Copies, because a view would keep its whole batch alive.
    return [snapshot(column[row]) for column in columns]


def _stack(layout: Layout, steps: list[list[Any]]) -> Any:
    pairs = zip(layout.leaves, zip(*steps, strict=True), strict=True)
    return layout.batch(
        [np.array(values) if leaf.is_array else object_array(values) for leaf, values in pairs]
    )
