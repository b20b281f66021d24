"""The requests of a rollout, which the caller sends to each worker.

    Begin -> Proceed -> Proceed -> ...

`Begin` gets the policy ready and calls it once, so that a refusal or an error there comes before
any env has stepped. Each `Proceed` takes steps and replies with them. One is usually enough. There
are more if the caller needs signs of life, if an env has to be rebuilt, or after a worker was lost.
"""

from __future__ import annotations

import dataclasses
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from vecenv._data.infos import Infos, unpack
from vecenv._data.values import Array
from vecenv._engine.messages import QUIET, FeatureRequest, Reply, Request
from vecenv._engine.pool.draw_watch import DrawWatch
from vecenv._layers import layers_of
from vecenv._policy.rollout_in_worker import ShardRollout
from vecenv._policy.signature import Signature

_SECONDS_TO_IMPORT = 60.0


class ListEnvModules(FeatureRequest):
    """Ask which modules define the envs and their wrappers. Their packages are the user's code."""

    def run(self, shard: Any, unfinished: Any) -> Reply:
        modules = []
        for env in shard.envs.envs:
            classes = [cls for layer in layers_of(env) for cls in type(layer).__mro__]
            modules.append({str(cls.__module__) for cls in classes})
        return Reply(results=modules)


class FinishHeld(FeatureRequest):
    """Make the same-step autoresets that `collect` has held back, before the policy is asked."""

    name, writes_rows, is_one_step = "reset", True, True

    def run(self, shard: Any, unfinished: Any) -> Reply:
        reply: Reply = shard.episodes.finish_held()
        return reply


@dataclasses.dataclass(kw_only=True)
class Begin(FeatureRequest):
    """Start a rollout. The reply says which rows are at the start of an episode."""

    signature: Signature
    num_steps: int
    seed: int | None
    policy: Callable[..., Any] | None = None
    """The user's own, for a shard in the caller's process."""
    attachment: bytes | None = None
    """The pickled policy, for a worker process."""
    memory: Any = None
    """This shard's rows of it. It is pickled if the policy is."""
    hidden_keys: tuple[str, ...] = ()
    """Info keys that the policy does not get."""
    result_arrays: list[Array | None] | None = None
    """The result's arrays of observations, for a shard in the caller's process."""
    result_memory: str | None = None
    """The name of shared memory that holds those arrays. With neither, replies carry the rows."""
    draw_watch: DrawWatch | None = None
    """For the sync classes, which note whether their envs draw from the caller's generators."""
    runs_trial: bool = False
    """Whether this worker is to test the policy for state."""
    may_resume: bool = False
    """Whether an env that fails may be rebuilt, so that the shard should keep its steps."""
    seconds_per_reply: float = math.inf
    steps_done: int = 0
    """How many steps the caller has already."""
    replaces_worker: bool = False
    """Whether it goes to a new worker in the middle of the rollout, after the old one was lost."""
    name = "rollout"

    def seconds_allowed(self, step_timeout: float) -> float:
        return step_timeout + _SECONDS_TO_IMPORT if self.attachment else step_timeout

    def run(self, shard: Any, unfinished: Any) -> Reply:
        rollout = ShardRollout(shard.episodes, self)
        if self.replaces_worker:
            shard.unfinished = rollout
            return QUIET
        if failures := rollout.choose_first_actions():
            return Reply(failures=failures)
        shard.unfinished = rollout
        return Reply(results=shard.episodes.output.starts.tolist())

    def rest(self, reply: Reply) -> Request | None:
        return Proceed(begin=self) if self.replaces_worker else None


@dataclasses.dataclass(kw_only=True)
class Proceed(FeatureRequest):
    """Take the next steps. The reply has them as one `RolloutPart`."""

    begin: Begin
    """What a new worker would need to take over from here. It stays with the caller."""
    rebuilt: list[int] | None = None
    """The members that failed in the step at which the shard has stopped."""
    name, writes_rows = "rollout", True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "begin": None}

    def seconds_allowed(self, step_timeout: float) -> float:
        return self.begin.seconds_per_reply + step_timeout

    def run(self, shard: Any, unfinished: Any) -> Reply:
        rollout: ShardRollout = unfinished
        reply = rollout.proceed(self.rebuilt or [])
        if rollout.goes_on_after(reply):
            shard.unfinished = rollout
        return reply

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        if not worker_was_lost:
            return dataclasses.replace(self, rebuilt=members)
        # From now on each reply has one step, so that another crash cannot undo steps again.
        return dataclasses.replace(
            self.begin, replaces_worker=True, seconds_per_reply=0.0, runs_trial=False
        )

    def rest(self, reply: Reply) -> Request | None:
        if not reply.results:
            return None
        part = reply.results[0]
        steps_done = self.begin.steps_done + len(part.rewards)
        if steps_done == self.begin.num_steps:
            return None
        memory = pickle.dumps(part.memory) if self.begin.attachment else part.memory
        return Proceed(begin=dataclasses.replace(self.begin, memory=memory, steps_done=steps_done))

    def parts(self, reply: Reply) -> Iterator[tuple[str, Any]]:
        for part in reply.results or ():
            for key, rows in part.extras.items():
                yield f"The policy's extra {key!r}", rows
            yield "The policy's memory", part.memory
            yield "An action", part.actions
            for entries in map(unpack, part.infos):
                yield from Infos(entries, 1 + max(entries, default=0)).named_values()
