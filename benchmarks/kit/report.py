"""Collects figures, each beside its peer and its goal, and prints them as they come."""

from dataclasses import asdict, dataclass, field
from typing import Any


class Unavailable(Exception):
    """A measurement cannot be taken on this machine. The message says what it needs."""


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    peer: str | None
    peer_value: float | None
    at_most: float | None
    at_least: float | None

    @property
    def ratio(self) -> float | None:
        return self.value / self.peer_value if self.peer_value else None

    @property
    def met(self) -> bool | None:
        """Whether the goal holds, if there is one."""
        if self.at_most is None and self.at_least is None:
            return None
        judged = self.value if self.peer is None else self.ratio
        if judged is None:
            return False
        too_high = self.at_most is not None and judged > self.at_most
        too_low = self.at_least is not None and judged < self.at_least
        return not (too_high or too_low)

    def __str__(self) -> str:
        parts = [f"{self.what:<50} {_rounded(self.value):>8} {self.unit:<7}"]
        if self.peer_value is not None:
            ratio = "" if self.ratio is None else f"{self.ratio:.2f}x "
            parts.append(f"{ratio}{self.peer} ({_rounded(self.peer_value)})")
        scale = f" {self.unit}" if self.peer is None else "x"
        for word, goal in (("at most", self.at_most), ("at least", self.at_least)):
            if goal is not None:
                parts.append(f"goal: {word} {goal:g}{scale}")
        if self.met is not None:
            parts.append("met" if self.met else "MISSED")
        return "  ".join(parts).rstrip()


@dataclass(frozen=True)
class Plot:
    name: str
    x_label: str
    y_label: str
    lines: dict[str, list[tuple[float, float]]]
    sizes: bool
    marks: dict[str, float]


@dataclass
class Report:
    """The results of one measurement."""

    figures: list[Figure] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)

    def figure(
        self,
        what: str,
        value: float,
        unit: str,
        *,
        peer: tuple[str, float] | None = None,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Record a figure. The goal bounds its ratio to `peer`, a (name, value), or else its value."""
        name, peer_value = peer or (None, None)
        self.figures.append(Figure(what, value, unit, name, peer_value, at_most, at_least))
        print(f"  {self.figures[-1]}", flush=True)

    def plot(
        self,
        name: str,
        x_label: str,
        y_label: str,
        lines: dict[str, list[tuple[float, float]]],
        *,
        sizes: bool = False,
        marks: dict[str, float] | None = None,
    ) -> None:
        """Record named series of (x, y). With `sizes`, x is in bytes. `marks` names moments on the x axis."""
        self.plots.append(Plot(name, x_label, y_label, lines, sizes, marks or {}))

    def as_json(self) -> dict[str, Any]:
        return {
            "figures": [asdict(each) | {"ratio": each.ratio, "met": each.met} for each in self.figures],
            "plots": [asdict(plot) for plot in self.plots],
        }


def size_text(size: float) -> str:
    for unit, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size:g} B"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
