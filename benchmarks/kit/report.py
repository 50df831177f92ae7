"""Collects figures, each beside its peer and its goal, and prints them as they come."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
Rounds = list[float]  # a sample from each round


class Unavailable(Exception):
    """A measurement cannot be taken on this machine. The message says what it needs."""


class UnknownPart(Exception):
    """`--only` names what the measurement does not have."""


class Unit(NamedTuple):
    """How a time is quoted."""

    name: str
    of_seconds: Callable[[float], float]


SECONDS = Unit("s", lambda seconds: seconds)
MILLISECONDS = Unit("ms", lambda seconds: seconds * 1e3)
MICROSECONDS = Unit("µs", lambda seconds: seconds * 1e6)


def speed(name: str, amount: float) -> Unit:
    return Unit(name, lambda seconds: amount / seconds)


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    peer: str | None
    peer_value: float | None
    ratios: Rounds
    slower_peers: dict[str, float]
    at_most: float | None
    at_least: float | None

    @property
    def ratio(self) -> float | None:
        return median(self.ratios) if self.ratios else None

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
        parts = [f"{self.what:<56} {_rounded(self.value):>8} {self.unit:<7}"]
        if self.peer_value is not None:
            ratio = f"{self.ratio:.2f}x " if self.ratios else ""
            if len(self.ratios) > 1:
                ratio += f"[{min(self.ratios):.2f} to {max(self.ratios):.2f}] "
            parts.append(f"{ratio}{self.peer} ({_rounded(self.peer_value)})")
        parts += [f"{name} ({_rounded(value)})" for name, value in self.slower_peers.items()]
        scale = f" {self.unit}" if self.peer is None else "x"
        for word, goal in (("at most", self.at_most), ("at least", self.at_least)):
            if goal is not None:
                parts.append(f"goal: {word} {goal:g}{scale}")
        if self.met is not None:
            parts.append("met" if self.met else "MISSED")
        return "  ".join(parts).rstrip()


@dataclass(frozen=True)
class Plot:
    """Ratios to a peer, to be drawn as rows of bars with a line at 1."""

    name: str
    axis_label: str
    series: dict[str, dict[str, Rounds]]  # by the label in the legend, then by the row


@dataclass
class Report:
    """The results of one measurement, and the parts and the number of rounds that were asked of it."""

    figures: list[Figure] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    only: Collection[str] = ()
    rounds: int | None = None
    _section: str = ""

    def choose(self, *groups: Collection[str]) -> list[list[str]]:
        """Of each group of parts, those that were asked for, or all if none of the group was."""
        known = [name for group in groups for name in group]
        if unknown := [name for name in self.only if name not in known]:
            raise UnknownPart(f"there is no part {unknown[0]!r}. Choose among {', '.join(known)}")
        return [[name for name in group if name in self.only] or list(group) for group in groups]

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Its name goes before those of the figures that are recorded meanwhile."""
        self._section = f"{name}: "
        try:
            yield
        finally:
            self._section = ""

    def figure(
        self,
        what: str,
        value: float | Rounds,
        unit: str,
        *,
        peer: tuple[str, float | Rounds] | None = None,
        slower_peers: dict[str, float] | None = None,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Record a figure. The goal bounds its ratio to `peer`, a (name, value), or else its value.

        Of several rounds it gives the median. Their ratios are taken round by round, so that drift cancels.
        """
        ours, name, theirs, ratios = _rounds(value), None, None, []
        if peer:
            name, theirs = peer[0], median(_rounds(peer[1]))
            ratios = [one / other for one, other in zip(ours, _rounds(peer[1]), strict=True) if other]
        what = self._section + what
        figure = Figure(what, median(ours), unit, name, theirs, ratios, slower_peers or {}, at_most, at_least)
        self.figures.append(figure)
        print(f"  {figure}", flush=True)

    def compare(
        self, what: str, unit: Unit, ours: Rounds, peers: Mapping[str, Rounds], **goal: float
    ) -> None:
        """Record our seconds beside those of the fastest peer."""
        fastest, *slower = sorted(peers, key=lambda name: median(peers[name]))
        self.figure(
            what,
            list(map(unit.of_seconds, ours)),
            unit.name,
            peer=(fastest, list(map(unit.of_seconds, peers[fastest]))),
            slower_peers={name: unit.of_seconds(median(peers[name])) for name in slower},
            **goal,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "figures": [asdict(each) | {"ratio": each.ratio, "met": each.met} for each in self.figures],
            "plots": [asdict(plot) for plot in self.plots],
        }


def size_text(size: float) -> str:
    for unit, scale in (("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size:g} B"


def _rounds(value: float | Rounds) -> Rounds:
    return value if isinstance(value, list) else [value]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
