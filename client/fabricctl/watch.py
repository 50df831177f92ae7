"""Shows a report again and again, for `--watch`."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import click
from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from fabricctl.common import Failure, console

T = TypeVar("T")

interval_option = click.option(
    "--interval", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between updates."
)


def repeat(first: T, take: Callable[[], T], interval: float) -> Iterator[T | Failure]:
    """`first`, and then a new report each interval. A failure is yielded, so a watch outlasts a restart."""
    yield first
    while True:
        time.sleep(interval)
        try:
            yield take()
        except Failure as failure:
            yield failure


def display(updates: Iterator[RenderableType | Failure]) -> None:
    """Show each update: in place of the last on a terminal, and one after another in a pipe."""
    frames = (Text(each.message, "bold red") if isinstance(each, Failure) else each for each in updates)
    screen = console()
    if not screen.is_terminal:
        for frame in frames:
            screen.print(frame, "")
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)
