"""Draws a recorded plot."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.kit.report import Plot, size_text


def draw(plot: Plot, folder: Path) -> Path:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for label, points in plot.lines.items():
        axes.plot(*zip(*points, strict=True), label=label, marker="." if plot.sizes else "")
    if plot.sizes:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(size))
    for label, x in plot.marks.items():
        axes.axvline(x, color="grey", linestyle=":")
        axes.text(x, 1.01, label, color="grey", ha="center", transform=axes.get_xaxis_transform())
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{plot.name}.png"
    figure.savefig(path, dpi=110)
    return path
