"""Draws a recorded plot."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.kit.report import Plot

COLOURS = "#1f5f99", "#9cc3e6"
FILLED = 0.8  # the share of a row's height that its bars take


def draw(plot: Plot, folder: Path) -> Path:
    """A bar is the median of the rounds, and its whisker is their range."""
    rows = list(dict.fromkeys(row for ratios in plot.series.values() for row in ratios))
    figure = Figure(figsize=(8, 1.2 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = FILLED / len(plot.series)
    for number, (label, ratios) in enumerate(plot.series.items()):
        levels = [rows.index(row) - FILLED / 2 + (number + 0.5) * height for row in ratios]
        medians = [median(rounds) for rounds in ratios.values()]
        axes.barh(levels, medians, height, label=label, color=COLOURS[number])
        for level, middle, rounds in zip(levels, medians, ratios.values(), strict=True):
            axes.hlines(level, min(rounds), max(rounds), color="grey", linewidth=0.8)
            axes.text(1.01, level, f"{middle:.2f}", size=8, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    # The axis fits the medians, so that one slow round cannot squeeze all the bars.
    longest = max(median(rounds) for ratios in plot.series.values() for rounds in ratios.values())
    axes.set(xlabel=plot.axis_label, xlim=(0, 1.15 * max(longest, 1)), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(plot.series), frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{plot.name}.png"
    figure.savefig(path, dpi=110)
    return path
