"""What a pool gives back for a reset or a step, and the splitting and merging of replies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from vecenv._data.infos import Info, infos_by_row, pack
from vecenv._data.values import Array
from vecenv._engine.messages import QUIET, Ending, Plan, Reply


class StepResult:
    """What a reset or a step gave for `rows`. The arrays are the caller's to keep."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    rows: Sequence[int]
    has_news: bool
    """If not, there are no infos, endings or restarts."""
    # Defaults, so that the common result is cheap to make.
    info_parts: Sequence[Any] = ()
    """Each shard's infos, in the form that the Plan asked for."""
    endings: Mapping[int, Ending] = {}
    """By row, under same-step autoreset. The row's own info is then that of its reset."""
    restarted: Sequence[int] = ()
    """Rows whose truncation only reports that their env was lost."""
    is_in_order = True
    """Whether `info_parts`, one after another, are for `rows` in their order."""
    is_by_row = False

    @classmethod
    def of_news(cls, rows: Sequence[int], replies: Sequence[Reply], by_row: bool) -> StepResult:
        """A result with these replies' infos, endings and restarts, and no arrays yet."""
        result = cls()
        result.rows, result.is_by_row, result.has_news = rows, by_row, bool(replies)
        result.info_parts = parts = []
        for reply in replies:
            if reply.infos:
                parts.append(reply.infos)
            if reply.endings:
                result.endings = {**result.endings, **reply.endings}
            if reply.restarted:
                result.restarted = [*result.restarted, *reply.restarted]
        return result

    def ending(self, row: int) -> Ending | None:
        return self.endings.get(row)

    def infos(self) -> list[Info]:
        """A dict for each of `rows`."""
        found: dict[int, Info] = {}
        for part in self.info_parts:
            found.update(infos_by_row(part, self.is_by_row))
        return [found.get(row) or {} for row in self.rows] if found else [{} for _ in self.rows]


def split_by_row(rows: Sequence[int], reply: Reply) -> list[tuple[Sequence[int], Reply]]:
    """A reply for each row, so that the rows of one worker can be handed out apart."""
    if reply is QUIET:
        return [([row], QUIET) for row in rows]
    infos, endings = infos_by_row(reply.infos or {}, True), reply.endings
    restarted = set(reply.restarted)
    replies = (
        Reply(
            {row: infos[row]} if row in infos else None,
            endings={row: endings[row]} if row in endings else {},
            restarted=[row] if row in restarted else (),
        )
        for row in rows
    )
    return [([row], own) for row, own in zip(rows, replies, strict=True)]


def merge_replies(replies: Sequence[Reply], plan: Plan) -> Reply:
    """One reply for an order that took several, because restarts came in between."""
    infos: dict[int, Info] = {}
    halted: set[int] = set()
    for reply in replies:
        # The envs that failed were asked again, so a later reply has the last word on them.
        halted |= {*reply.halted} - {*plan.row_list([m for m in reply.failures if m is not None])}
        for row in reply.restarted:
            infos.pop(row, None)
        infos |= infos_by_row(reply.infos or {}, plan.infos_by_row)
    rows = sorted(infos)
    as_planned = plan.infos_by_row or not rows
    return Reply(
        infos if as_planned else pack(rows, [infos[row] for row in rows], plan.whole_keys),
        [result for reply in replies for result in reply.results or ()],
        failures=replies[-1].failures,
        endings={row: ending for reply in replies for row, ending in reply.endings.items()},
        restarted=[row for reply in replies for row in reply.restarted],
        halted=list(halted),
    )
