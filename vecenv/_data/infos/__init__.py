"""Infos on their way from the envs to the caller.

    env's dict -> TableWriter -> a column for each key -> TableReader -> Infos -> arrays, or dicts

The columns are in a `Table`, which worker processes share with the caller. A value that has no
column is *loose*: it travels in the reply. With no shared memory, and in a rollout, a worker packs
a table of its own into the reply. Envs in the caller's process need none, and hand over dicts.
"""

from vecenv._data.infos.entries import ENDING_INFO, ENDING_OBS, WAS_RESTARTED, Ending, Infos
from vecenv._data.infos.reader import ListReader, Packed, TableReader, unpack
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
from vecenv._data.infos.table import Table
from vecenv._data.infos.writer import InfoWriter, ListWriter, TableWriter

__all__ = [
    "ENDING_INFO",
    "ENDING_OBS",
    "FINAL_KEYS",
    "RESTARTED",
    "WAS_RESTARTED",
    "Ending",
    "Info",
    "InfoWriter",
    "Infos",
    "ListReader",
    "ListWriter",
    "Packed",
    "Table",
    "TableReader",
    "TableWriter",
    "by_key",
    "join_rows",
    "merge",
    "split",
    "spread",
    "unpack",
]
