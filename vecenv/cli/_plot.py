"""The picture of `vecenv bench --plot`."""

from __future__ import annotations

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


def check_path(path: Path) -> None:
    """Refuse now what would otherwise fail after all the measuring."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot needs a file that ends in one of: {', '.join(formats)}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {str(path.parent)!r}.")


def draw(path: Path, env_id: str, curve: dict[int, dict[str, float]], limit: str) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for rates in curve.values() for name in rates):
        counts = [count for count in curve if name in curve[count]]
        style = "k:" if name == limit else "o-" if name.startswith("vecenv") else "s--"
        axes.plot(counts, [curve[count][name] for count in counts], style, label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(curve), [str(count) for count in curve])
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="number of envs", ylabel="env steps per second")
    axes.set_title(env_id, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=120)
