"""A result's infos, endings and restarts in Gymnasium's words."""

from __future__ import annotations

import numpy as np

from vecenv._data.infos import Info, Joiner, pack
from vecenv._engine import StepResult

WHOLE_KEYS = ("final_obs",)
FINAL_KEYS = ("final_obs", "final_info")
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
        if not result.has_news:
            return {}
        count = len(result.rows)
        joiner = self._joiners.get(count)
        if not joiner:
            joiner = self._joiners[count] = Joiner(count, WHOLE_KEYS)
        if result.restarted or result.is_by_row or type(result.rows) is not range:
            is_plain = result.is_in_order and not (result.restarted or result.endings)
            joined = is_plain and result.info_parts and joiner.tables.join(result.info_parts)
            return joined or joiner.from_rows(row_infos(result))
        if not result.endings:
            return joiner.join(result.info_parts) if result.info_parts else {}
        if not result.info_parts:
            return _only_endings(joiner, count, result)
        finals = {
            row: {"final_obs": ending.observation, "final_info": ending.info}
            for row, ending in sorted(result.endings.items())
        }
        return joiner.join(result.info_parts, leading=finals)


def _only_endings(joiner: Joiner, count: int, result: StepResult) -> Info:
    """The common step under same-step autoreset, where no other key competes for a place."""
    observations, mask, infos = np.empty(count, object), np.zeros(count, np.bool_), {}
    for row in sorted(result.endings):
        observations[row], info = result.endings[row]
        mask[row] = True
        if info:
            infos[row] = info
    final_info = joiner.join([pack([*infos], [*infos.values()], WHOLE_KEYS)]) if infos else {}
    return {
        "final_obs": observations,
        "_final_obs": mask,
        "final_info": final_info,
        "_final_info": mask.copy(),
    }
