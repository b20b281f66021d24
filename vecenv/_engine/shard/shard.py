"""A shard is all the envs of one worker. It hands each request to the code that serves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vecenv._engine import messages
from vecenv._engine.host import Host, new_board
from vecenv._engine.messages import PLAIN_STEP, QUIET, EnvFn, Reply, Request
from vecenv._engine.shard import checkpoint
from vecenv._engine.shard.episodes import Episodes
from vecenv._engine.shard.roster import Dialect, Roster


class Shard:
    """It is made in the caller, sent to its worker, and there given a host by `settle_in`."""

    roster: Roster
    episodes: Episodes

    def __init__(
        self,
        env_fns: Sequence[EnvFn] | Callable[[], Sequence[EnvFn]],
        members: range,
        dialect: Dialect,
    ) -> None:
        """`env_fns` may be a function that gives the factories, once it is in the worker."""
        self.env_fns, self._dialect = env_fns, dialect
        self.member_ids = members
        self.unfinished: Any = None
        """What a request has left for its sequel, such as a rollout that waits for a restart."""
        self._plain_actions: Any = None
        self._is_open = self._was_interrupted = self._is_revoked = False

    def settle_in(self, host: Host) -> None:
        self.host = host
        env_fns = self.env_fns() if callable(self.env_fns) else self.env_fns
        self.roster = Roster(env_fns, self.member_ids.start, self._dialect, host)

    def handle(self, request: Request) -> Reply:
        if self._was_interrupted:
            self._tidy_up(request)
        self._was_interrupted = True  # Until this method returns.
        if self._is_open and self.episodes.output.blocks:
            self.episodes.output.follow_block()
        if request is PLAIN_STEP and (actions := self._plain_actions) is not None:
            episodes = self.episodes
            # An env may keep or edit its row, but a scalar is a copy already.
            reply = episodes.step(episodes.all, actions if actions.ndim == 1 else actions.copy())
        else:
            reply = self._dispatch(request, self.roster.indices(request.members))
        self._was_interrupted = self._is_revoked
        return reply

    def _dispatch(self, request: Request, indices: Sequence[int]) -> Reply:
        match request:
            case messages.Step():
                with self.episodes.on_terms(indices, request.runs_tasks, request.holds):
                    return self.episodes.step(indices, self.episodes.actions(indices, request))
            case messages.Rebuild():
                return self.episodes.rebuild(indices, request)
            case messages.Ping():
                return QUIET
        unfinished, self.unfinished = self.unfinished, None
        match request:
            case messages.Reset():
                with self.episodes.on_terms(indices, request.runs_tasks, ()):
                    return self.episodes.reset(indices, request)
            case messages.Call():
                return self.roster.call(indices, request)
            case messages.SetAttribute():
                return self.roster.set_attribute(indices, request)
            case messages.SetAutoreset():
                return self.episodes.set_autoreset(indices, request)
            case messages.SetNextReset():
                return self.episodes.set_next_reset(indices, request)
            case messages.Save():
                return checkpoint.save(self.episodes, indices, request)
            case messages.PrepareLoad():
                self.unfinished = load = checkpoint.PreparedLoad(self.episodes, indices, request)
                return load.reply
            case messages.FinishLoad():
                return checkpoint.finish_load(unfinished, request)
            case messages.Build():
                return self.roster.build()
            case messages.Open():
                self.episodes, self._is_open = Episodes(self.roster, request.plan), True
                if self.episodes.is_plain:
                    self._plain_actions = self.episodes.output.plain_actions
            case messages.Close():
                return self.roster.close()
            case messages.Errand():
                return request.run(self, unfinished)
        return QUIET

    def _tidy_up(self, request: Request) -> None:
        self.roster.runner.forget_request()
        if self._is_open:
            self.episodes.output.forget_news()
        if self._is_revoked and isinstance(request, messages.Close):
            self.roster.runner.board = new_board()

    def revoke_rows(self) -> None:
        """From another thread: whatever this shard is doing, it must write no more."""
        self._is_revoked = self._was_interrupted = True
        # Each path from an env's return to a row touches one of these first, which now raises.
        self.host.board.release()
        if self._is_open:
            self.episodes.is_revoked = True
            self.episodes.output.rewards.release()
