"""A worker's side of a rollout: stepping its own envs, with no message between the steps."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from vecenv._data.values import Array
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import QUIET, Failures, Reply
from vecenv._engine.shard.episodes import Episodes
from vecenv._policy.observation_arrays import ObservationArrays
from vecenv._policy.shard_actor import Decision, ShardActor
from vecenv._policy.step_log import StepLog

if TYPE_CHECKING:
    from vecenv._policy.rollout_requests import Begin


class ShardRollout:
    """One rollout in one shard. It lasts from the `Begin` to the last `Proceed`."""

    def __init__(self, episodes: Episodes, request: Begin) -> None:
        self._episodes, self._request = episodes, request
        self._board = episodes.envs.host.board
        self._steps_sent = request.steps_done
        # This comes before anything that can fail. The caller has sent us shared memory for the
        # result, which would stay allocated in our socket if we did not receive it.
        self._result_arrays = self._own_rows_of_result()
        self._actor = ShardActor(episodes, request)
        self._first_decision: Decision | None = None
        self._step_replies: list[Reply] = []
        """The steps' own replies that were not empty. Our next reply sums them up."""

    def _own_rows_of_result(self) -> list[Array | None]:
        """For each leaf, where to write the observations. With None they go into the replies."""
        request, plan, output = self._request, self._episodes.plan, self._episodes.output
        start, stop = output.first_row, output.first_row + output.num_rows
        if request.result_memory:
            num_rows = plan.row_starts[-1]
            layout = ObservationArrays(plan.observations, request.num_steps, num_rows)
            # The workers share the cost of allocating the pages, and pay it before they step.
            share = layout.nbytes * start // num_rows, layout.nbytes * stop // num_rows
            host = self._episodes.envs.host
            arrays = layout.in_memory(host.map_shared(request.result_memory, layout.nbytes, *share))
        elif request.result_arrays:
            arrays = request.result_arrays
        else:
            return [None] * len(plan.observations.leaves)
        return [None if array is None else array[:, start:stop] for array in arrays]

    def choose_first_actions(self) -> Failures:
        """Call the policy while no env has stepped, so that an error leaves them all usable."""
        episodes = self._episodes
        try:
            self._first_decision = self._actor.decide()
        except Exception as error:
            episodes.runner.raise_if_callers(error)
            return {None: error}
        finally:
            episodes.hooks.after_envs()
        return {}

    def proceed(self, rebuilt: list[int]) -> Reply:
        """Take steps until the rollout is done, a reply is due, or an env or the policy fails.

        Without a failure, the reply has the steps. After an env's failure they stay in our log,
        and the caller may rebuild that env and call again. `rebuilt` then names it.
        """
        if not rebuilt:
            self._log = self._new_log()
        steps_before = self._log.num_steps
        failures = self._take_steps(rebuilt)
        reply = self._news_of_envs(has_stepped=self._log.num_steps > steps_before)
        if failures or self._board[CANCELLED]:
            return reply._replace(failures=failures)
        self._steps_sent += self._log.num_steps
        part = self._log.part(self._actor.memory)
        return reply._replace(results=[part], rows=self._episodes.output.export(None))

    def goes_on_after(self, reply: Reply) -> bool:
        """Whether the caller may send another `Proceed` after this reply."""
        if reply.failures:  # No restart mends the policy's failure, whose key is None.
            return self._request.may_resume and None not in reply.failures
        return bool(reply.results) and self._steps_sent < self._request.num_steps

    def _new_log(self) -> StepLog:
        request, sent = self._request, self._steps_sent
        # `seconds_per_reply` is 0 after a worker's crash, and then every step is sent at once.
        capacity = request.num_steps - sent if request.seconds_per_reply else 1
        arrays = [None if array is None else array[sent:] for array in self._result_arrays]
        return StepLog(self._episodes, capacity, arrays)

    def _take_steps(self, rebuilt: list[int]) -> Failures:
        episodes, log = self._episodes, self._log
        if rebuilt and (failures := self._complete_failed_step(rebuilt)):
            return failures
        deadline = perf_counter() + self._request.seconds_per_reply
        while log.num_steps < log.capacity and not self._board[CANCELLED]:
            try:
                decision = self._first_decision or self._actor.decide()
            except Exception as error:
                episodes.runner.raise_if_callers(error)
                episodes.hooks.after_envs()
                return {None: error}
            self._first_decision = None
            columns, numbers, extras = decision
            log.add_actions(numbers, extras)
            failures = self._step(episodes.all, episodes.split_actions(episodes.all, columns))
            if failures or perf_counter() > deadline:
                return failures
        return {}

    def _complete_failed_step(self, rebuilt: list[int]) -> Failures:
        """The other envs have taken that step. The new ones now report a truncation in it."""
        episodes, log = self._episodes, self._log
        indices = episodes.envs.indices(rebuilt)
        for index in indices:
            member = episodes.members[index]
            member.stand_in([leaf[log.num_steps, member.rows] for leaf in log.observations])
        return self._step(indices, [None] * len(indices))

    def _step(self, indices: Sequence[int], actions: Any) -> Failures:
        watch = self._request.draw_watch
        if watch:
            watch.before_call(steps_envs=True)
        reply = self._episodes.step(indices, actions, exports=False)
        if watch:
            watch.after_call(None)
        if reply is not QUIET:
            self._step_replies.append(reply)
            if reply.failures:
                return dict(reply.failures)
        self._log.add_results()
        return {}

    def _news_of_envs(self, has_stepped: bool) -> Reply:
        """What the caller must know in order to restart envs, as one reply for all our steps."""
        restarted: list[int] = []
        reseeded: list[int] = []
        for reply in self._step_replies:
            reseeded += reply.reseeded
            if has_stepped:  # The caller takes these rows as proof that a restart has worked.
                restarted += reply.restarted
        self._step_replies = []
        members = self._episodes.members
        statistics = {member.number: member.statistics for member in members if member.statistics}
        return Reply(restarted=restarted, reseeded=reseeded, statistics=statistics)
