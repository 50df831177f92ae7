"""What the commands share: options, requests to the daemon, exit statuses and formatting."""

from __future__ import annotations

import ipaddress
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from fabric_core.addresses import check_name

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

PROBLEM = 1
NO_DAEMON = 3

socket_option = click.option(
    "--socket",
    type=click.Path(dir_okay=False, readable=False),
    help="The daemon's socket. Default: $FABRIC_SOCKET, else your own daemon's, else the system's.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Failure(click.ClickException):
    """Ends the command with one line on stderr."""

    exit_code = PROBLEM

    def __init__(self, message: str) -> None:
        super().__init__(plain(message))


class NoDaemon(Failure):
    exit_code = NO_DAEMON


@contextmanager
def fabric_errors() -> Iterator[None]:
    """Turn the SDK's errors into a line and an exit status."""
    from nodefabric import DaemonUnavailable, FabricError

    try:
        yield
    except DaemonUnavailable as error:
        raise NoDaemon(str(error)) from None
    except FabricError as error:
        raise Failure(str(error)) from None


def ask(op: str, socket: str | None, **arguments: Any) -> dict[str, Any]:
    """Send the daemon one request. An error becomes a `Failure`."""
    from nodefabric._daemon.control import request

    with fabric_errors():
        return request(op, socket=socket, **arguments)


def _check_node(ctx: click.Context, param: click.Parameter, value: str) -> str:
    try:
        return value if ctx.resilient_parsing else check_name(value, "node name")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def completer(section: str, key: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes an argument from one section of the daemon's status."""

    def complete(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
        try:
            rows = ask("status", ctx.params.get("socket"), timeout=1.0)[section]
        except Failure:
            return []
        return [row[key] for row in rows if row[key].startswith(start)]

    return complete


node_argument = click.argument("node", callback=_check_node, shell_complete=completer("peers", "node"))


def plain(text: object) -> str:
    """`text` on one line, with control characters escaped so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def console() -> Console:
    """A console that reads no markup in text. Style comes from `rich.text.Text` alone."""
    from rich.console import Console

    # In a pipe, a row stays on one line for grep.
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400)


def table(*columns: str) -> Table:
    """A borderless table. A heading that starts with ">" makes its column right-aligned."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        made.add_column(column.lstrip(">"), justify="right" if column[:1] == ">" else "left", overflow="fold")
    return made


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1000 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"


def micros_text(micros: float) -> str:
    return f"{micros:.0f} µs" if micros < 1000 else f"{micros / 1000:.1f} ms"


def ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The host in a rail's or a link's address, such as `[fd00::1]:7470`."""
    return ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))


def read_text(path: str, limit: int) -> str:
    """The text of a file that a person wrote. Raises `ValueError` with the reason if it is unreadable."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    if len(text) > limit:
        raise ValueError(f"it is over the limit of {bytes_text(limit)}")
    return text
