"""Infos on their way from the envs to the caller.

    env's dict -> InfoWriter -> a record in the InfoSheet -> Infos -> arrays, or a dict per row

The sheet has a record for each row, in memory that workers may share. A record holds an info's
values, and its `Form` says what they are. A value that does not fit is *loose*: it travels in the
reply, as does a form when it is first used.
"""

from vecenv._data.infos.batch import Ending, Group, Infos
from vecenv._data.infos.rows import (
    FINAL_KEYS,
    RESTARTED,
    Info,
    by_key,
    join_rows,
    merge,
    split,
    spread,
)
from vecenv._data.infos.sheet import InfoSheet, InfoWriter, Notes, table_widths

__all__ = [
    "FINAL_KEYS",
    "RESTARTED",
    "Ending",
    "Group",
    "Info",
    "InfoSheet",
    "InfoWriter",
    "Infos",
    "Notes",
    "by_key",
    "join_rows",
    "merge",
    "split",
    "spread",
    "table_widths",
]
