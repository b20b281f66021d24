"""The picture of a profile."""

from __future__ import annotations

import os

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from vecenv._data.values import Array

_ACTIVITIES = {"stepping": "tab:blue", "resetting": "tab:orange", "policy or call": "tab:purple"}
_CALLER = "your own code", "tab:green"
_MOST_LABELS = 32


def draw(
    path: str | os.PathLike[str],
    title: str,
    calls: Array,
    changes: dict[int, Array],
    since: float,
    until: float,
) -> None:
    """`calls` has a row for each call of ours: when it began and when it returned."""
    height = 1.7 + 0.3 * min(len(changes), _MOST_LABELS)
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()

    def bars(lane: int, starts: Array, ends: Array, colour: str) -> None:
        spans = 1000 * np.column_stack([starts - since, ends - starts])[ends > since]
        axes.broken_barh(spans.tolist(), (lane - 0.4, 0.8), facecolors=colour)

    bars(-1, calls[:-1, 1], calls[1:, 0], _CALLER[1])
    for worker, own in changes.items():
        for activity, colour in enumerate(_ACTIVITIES.values()):
            is_it = own[:-1, 1] == activity
            bars(worker, own[:-1, 0][is_it], own[1:, 0][is_it], colour)
    labelled = sorted(changes)[:: 1 + len(changes) // _MOST_LABELS]
    axes.set_yticks([-1, *labelled], ["caller", *(f"worker {worker}" for worker in labelled)])
    axes.set(xlim=(0, max(1000 * (until - since), 0.001)), xlabel="milliseconds")
    axes.invert_yaxis()
    axes.set_title(title, parse_math=False)
    legend = [Patch(color=colour, label=name) for name, colour in [_CALLER, *_ACTIVITIES.items()]]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)
