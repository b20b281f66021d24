"""What the two loops of `collect` share: beginning episodes, ending them, and getting actions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._data.values import Array
from vecenv._engine import Keywords
from vecenv._policy.actor import Actor
from vecenv._policy.builder import Batch, EpisodeBuilder
from vecenv._policy.goals import Quotas, Tasks
from vecenv.envs._rows import autoreset_mode_of


class Run:
    """One call of `collect`. A *task* is one of its `episode_seeds`, with that seed's options.

    With `asks_about_all`, the policy is also asked about envs that are idle or about to autoreset.
    """

    def __init__(
        self,
        envs: Any,
        actor: Actor,
        goal: Quotas | Tasks,
        keeps_infos: bool,
        asks_about_all: bool,
        progress: Callable[[int], Any],
    ) -> None:
        self._envs, self._actor, self._goal = envs, actor, goal
        self._asks_about_all, self._progress = asks_about_all, progress
        self._everyone, self._core = range(envs.num_envs), getattr(envs, "unwrapped", envs)
        self._mode = autoreset_mode_of(envs.metadata)
        self._is_same_step = self._mode is AutoresetMode.SAME_STEP
        self._builder = EpisodeBuilder(envs, self._is_same_step, keeps_infos)
        self._last_actions: tuple[Any, int] = None, 0

    def run(self, seed: int | None) -> None:
        raise NotImplementedError

    def _first_reset(self, seed: int | None) -> Keywords:
        """The arguments of `reset`. Envs without a task repeat the first: they may need options."""
        if not isinstance(self._goal, Tasks):
            return {"seed": seed}
        given = self._goal.hand_out(self._everyone)
        first = next(iter(given.values()))
        tasks = [given.get(env_id, first) for env_id in self._everyone]
        options = [task["options"] for task in tasks]
        is_shared = all(own is options[0] for own in options)
        return {
            "seed": [task["seed"] for task in tasks],
            "options": options[0] if is_shared else options,
        }

    def _begin(self, batch: Batch, places: Iterable[int]) -> list[int]:
        """Record the episodes that begin at these places, if wanted. Returns their envs."""
        goal, builder, begun = self._goal, self._builder, []
        for place in places:
            if (env_id := batch.ids[place]) not in builder.running and goal.wants(env_id):
                builder.begin(batch, place, goal.seed_of(env_id))
                begun.append(env_id)
        return begun

    def _note_results(
        self, batch: Batch, rewards: Any, terminated: Array, truncated: Array, lost: Iterable[int]
    ) -> None:
        goal, lost = self._goal, set(lost)
        unbegun = [env_id for env_id in lost if env_id not in self._builder.running]
        for episode in self._builder.note_results(batch, rewards, terminated, truncated, lost):
            goal.accept(episode, self._progress)
        for env_id in unbegun:
            if isinstance(goal, Tasks) and goal.wants(env_id):
                goal.take_back(env_id)

    def _actions(self, stepping: Sequence[int], asked: Sequence[int], observations: Any) -> Any:
        """Actions for the envs `stepping`, given the observations of those that are `asked`.

        The others are idle, or about to autoreset, and get a copy of some other env's action.
        """
        if asked:
            actions, extras = self._actor.act(asked, observations)
            self._builder.note_actions(asked, actions, extras)
            self._last_actions = actions, len(asked)
            if len(asked) == len(stepping):
                return actions
        actions, count = self._last_actions
        place = {env_id: at for at, env_id in enumerate(asked)}
        places = [place.get(env_id, 0) for env_id in stepping]
        return self._builder.actions.take(actions, count, places, "actions")

    def _cover_autoresets(self, env_ids: Sequence[int], covered: bool = True) -> None:
        """Give these envs' next autoreset the first task's options, in case `reset` needs some.

        `covered=False` takes them back.
        """
        if env_ids and self._spare_options is not None:
            keywords = {"options": self._spare_options} if covered else {}
            self._core._pool.calls.set_next_reset(dict.fromkeys(env_ids, keywords))

    @property
    def _spare_options(self) -> Any:
        return self._goal.first_options if isinstance(self._goal, Tasks) else None
