"""A shard is all the envs of one worker. It hands each request to the code that serves it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vecenv._engine import messages
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.host import Host, new_board
from vecenv._engine.messages import (
    PLAIN_STEP,
    QUIET,
    EnvFn,
    Ping,
    Rebuild,
    Reply,
    Request,
    Reset,
    Step,
)
from vecenv._engine.shard.envs import Dialect, ShardEnvs
from vecenv._engine.shard.episodes import Episodes


class Shard:
    """It is made in the caller, sent to its worker, and there given a host by `settle_in`."""

    envs: ShardEnvs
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
        self.envs = ShardEnvs(env_fns, self.member_ids.start, self._dialect, host)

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
            reply = self._dispatch(request, self.envs.indices(request.members))
        self._was_interrupted = self._is_revoked
        return reply

    def _dispatch(self, request: Request, indices: Sequence[int]) -> Reply:
        # The frequent requests come first, and by their type, which is much faster than `match`.
        if type(request) is Step:
            episodes, actions = self.episodes, self.episodes.actions(indices, request)
            if not (request.runs_tasks or request.holds):
                return episodes.step(indices, actions)
            step = functools.partial(episodes.step, indices, actions)
            return episodes.with_options(step, indices, request.runs_tasks, request.holds)
        if type(request) is Rebuild:
            return self.episodes.rebuild(indices, request)
        if type(request) is Ping:
            return QUIET
        unfinished, self.unfinished = self.unfinished, None
        if type(request) is Call:
            return self.envs.call(indices, request)
        if type(request) is SetAttribute:
            return self.envs.set_attribute(indices, request)
        if type(request) is Reset:
            if not request.runs_tasks:
                return self.episodes.reset(indices, request)
            reset = functools.partial(self.episodes.reset, indices, request)
            return self.episodes.with_options(reset, indices, runs_tasks=True, holds=())
        match request:
            case messages.SetAutoreset():
                return self.episodes.set_autoreset(indices, request)
            case messages.SetNextReset():
                return self.episodes.set_next_reset(indices, request)
            case messages.Build():
                return self.envs.build()
            case messages.Open():
                self.episodes, self._is_open = Episodes(self.envs, request.plan), True
                if self.episodes.is_plain:
                    self._plain_actions = self.episodes.output.plain_actions
            case messages.Close():
                return self.envs.close()
            case messages.FeatureRequest():
                return request.run(self, unfinished)
        return QUIET

    def _tidy_up(self, request: Request) -> None:
        self.envs.runner.forget_request()
        if self._is_open:
            self.episodes.output.forget_news()
        if self._is_revoked and isinstance(request, messages.Close):
            self.envs.runner.board = new_board()

    def revoke_rows(self) -> None:
        """From another thread: whatever this shard is doing, it must write no more."""
        self._is_revoked = self._was_interrupted = True
        # Each path from an env's return to a row touches one of these first, which now raises.
        self.host.board.release()
        if self._is_open:
            self.episodes.is_revoked = True
            self.episodes.output.rewards.release()
