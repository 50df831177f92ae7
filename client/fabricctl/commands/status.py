"""`fabricctl status`."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

import click

from fabricctl.common import PROBLEM, Failure, ask, console, json_option, print_json, socket_option
from fabricctl.status_view import Rates, Status, keyed_links, link_rates, problems, render
from fabricctl.watch import display, interval_option, repeat


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Keep watching, with each link's live rates.")
@interval_option
@click.option("--all", "everything", is_flag=True, help="List every peer and endpoint, however many.")
@json_option
@socket_option
def command(watch: bool, interval: float, everything: bool, as_json: bool, socket: str | None) -> None:
    """Show rails, peers, links and endpoints.

    Exits with 1 if a rail, a link or a needed peer is down, or a route, an MTU or a name is wrong.
    """
    status = ask("status", socket)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            updates = _updates(status, socket, interval)
            _stream(updates) if as_json else _display(updates, everything)
        return
    if as_json:
        print_json(status)
    else:
        console().print(render(status, everything=everything))
    sys.exit(PROBLEM if problems(status) else 0)


Update = tuple[Status, Rates] | Failure


def _updates(before: Status, socket: str | None, interval: float) -> Iterator[Update]:
    """A status per interval, with each link's rates since the last one."""
    then = time.monotonic()

    def take() -> tuple[Status, Rates]:
        nonlocal before, then
        status, now = ask("status", socket), time.monotonic()
        rates = link_rates(before, status, now - then)
        before, then = status, now
        return status, rates

    return repeat((before, {}), take, interval)


def _stream(updates: Iterator[Update]) -> None:
    for update in updates:
        if isinstance(update, Failure):
            update.show()
            continue
        status, rates = update
        for peer in status["peers"]:
            for key, link in keyed_links(peer):
                link["tx_bytes_per_s"], link["rx_bytes_per_s"] = map(round, rates.get(key, (0, 0)))
        click.echo(json.dumps(status))


def _display(updates: Iterator[Update], everything: bool) -> None:
    display(update if isinstance(update, Failure) else render(*update, everything) for update in updates)
