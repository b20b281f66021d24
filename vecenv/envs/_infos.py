"""A result's infos, endings and restarts in Gymnasium's words."""

from __future__ import annotations

from vecenv._data.infos import Info, Joiner
from vecenv._engine import StepResult

WHOLE_KEYS = ("final_obs",)
RESTARTED = "restarted"


def row_infos(result: StepResult) -> list[Info]:
    """A dict for each row."""
    infos = result.infos()
    if result.endings or result.restarted:
        restarted = set(result.restarted)
        for place, row in enumerate(result.rows):
            mark = {RESTARTED: True} if row in restarted else {}
            ending = result.endings.get(row)
            final = (
                {"final_obs": ending.observation, "final_info": ending.info | mark}
                if ending
                else {}
            )
            infos[place] = {**final, **infos[place], **final, **mark}
    return infos


class InfoJoiner:
    """Makes the dict of arrays, for results with any number of rows."""

    def __init__(self) -> None:
        self._joiners: dict[int, Joiner] = {}

    def join(self, result: StepResult) -> Info:
        count = len(result.rows)
        joiner = self._joiners.get(count)
        if not joiner:
            joiner = self._joiners[count] = Joiner(count, WHOLE_KEYS)
        if result.restarted or type(result.rows) is not range:
            return joiner.from_rows(row_infos(result))
        if not result.endings:
            return joiner.join(result.info_parts) if result.info_parts else {}
        finals = {
            row: {"final_obs": ending.observation, "final_info": ending.info}
            for row, ending in sorted(result.endings.items())
        }
        return joiner.join(result.info_parts, leading=finals)
