"""A shard is all the envs of one worker. It hands each request to the code that serves it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._engine import messages
from vecenv._engine.host import new_board
from vecenv._engine.messages import PLAIN_STEP, QUIET, Reply, Request
from vecenv._engine.shard import checkpoint, rollout
from vecenv._engine.shard.episodes import Episodes


class Shard(Episodes):
    """It is made in the caller, sent to its worker, and there given a host by `settle_in`."""

    _was_interrupted = False
    _rollout: rollout.ShardRollout | None = None
    _load: checkpoint.PreparedLoad | None = None

    def handle(self, request: Request) -> Reply:
        if self._was_interrupted:
            self._tidy_up(request)
        self._was_interrupted = True  # Until this method returns.
        if self._is_open and self.output.blocks:
            self.output.follow_block()
        if request is PLAIN_STEP and self._is_plain:
            actions: Any = self.output.plain_actions
            # An env may keep or edit its row, but a scalar is a copy already.
            reply = self.step(self.all, actions if actions.ndim == 1 else actions.copy())
        else:
            reply = self._dispatch(request, self.indices(request.members))
        self._was_interrupted = self._is_revoked
        return reply

    def _dispatch(self, request: Request, indices: Sequence[int]) -> Reply:
        if self._rollout and not isinstance(request, messages.Roll | messages.Rebuild):
            self._rollout = None  # The caller has given it up.
        match request:
            case messages.Step():
                return self.step(indices, self.actions(indices, request))
            case messages.Reset():
                return self.reset(indices, request)
            case messages.Call():
                return self.call(indices, request)
            case messages.SetAttribute():
                return self.set_attribute(indices, request)
            case messages.SetAutoreset():
                return self.set_autoreset(indices, request)
            case messages.SetNextReset():
                return self.set_next_reset(indices, request)
            case messages.Roll():
                return self._roll(request)
            case messages.Save():
                return checkpoint.save(self, indices, request)
            case messages.PrepareLoad():
                self._load = checkpoint.PreparedLoad(self, indices, request)
                return self._load.reply
            case messages.FinishLoad():
                return self._finish_load(request)
            case messages.Rebuild():
                return self.rebuild(indices, request)
            case messages.Build():
                return self.build()
            case messages.Open():
                return self.open(request.plan)
            case messages.Close():
                return self.close()
        return QUIET

    def _roll(self, request: messages.Roll) -> Reply:
        goes_on = request.resumed or request.done
        run, self._rollout = (
            (self._rollout if goes_on else None) or rollout.ShardRollout(self, request),
            None,
        )
        reply = run.run(request)
        self._rollout = run if run.is_unfinished else None
        return reply

    def _finish_load(self, request: messages.FinishLoad) -> Reply:
        load, self._load = self._load, None
        if load or not request.commits:
            return load.finish(request) if load else QUIET
        problem = "A worker was lost during `load_state`. Load the state again, or call `reset()`."
        return Reply(failures={None: RuntimeError(problem)})

    def _tidy_up(self, request: Request) -> None:
        self.runner.forget_request()
        if self._is_open:
            self.output.forget_news()
        if self._is_revoked and isinstance(request, messages.Close):
            self.runner.board = new_board()

    def revoke_rows(self) -> None:
        """From another thread: whatever this shard is doing, it must write no more."""
        self._is_revoked = self._was_interrupted = True
        # Each path from an env's return to a row touches one of these first, which now raises.
        self.host.board.release()
        if self._is_open:
            self.output.rewards.release()
