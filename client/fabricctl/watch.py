"""Shows a report again and again, for `--watch`."""

from collections.abc import Iterator

import click
from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from fabricctl.common import Failure, console

interval_option = click.option(
    "--interval", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between updates."
)


def display(updates: Iterator[RenderableType | Failure]) -> None:
    """Each in place of the last on a terminal, and one after another in a pipe."""
    frames = (Text(each.message, "bold red") if isinstance(each, Failure) else each for each in updates)
    screen = console()
    if not screen.is_terminal:
        for frame in frames:
            screen.print(frame, "")
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)
