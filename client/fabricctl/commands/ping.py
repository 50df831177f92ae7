"""`fabricctl ping NODE`."""

import statistics
import sys
from collections import defaultdict
from typing import Any

import click
from rich.text import Text

import nodefabric.sync
from fabricctl import common
from fabricctl.common import ask, micros_text, plain


@click.command()
@common.node_argument
@click.option("--count", "-c", type=click.IntRange(1, 10**6), default=10, help="Round trips on each link.")
@click.option("--timeout", type=click.FloatRange(0.01, 60), default=2.0, help="Seconds to wait for each.")
@common.json_option
@common.socket_option
def command(node: str, count: int, timeout: float, as_json: bool, socket: str | None) -> None:
    """Time the round trip of each link to NODE.

    Exits with 1 if a link is down or leaves a ping unanswered.
    """
    samples: dict[tuple[str, str, int], list[int | None]] = defaultdict(list)
    with common.fabric_errors(), nodefabric.sync.open(socket=socket) as endpoint:
        endpoint.irecv(source=f"{node}/ping")  # naming the node makes the daemon connect to it
        for _ in range(count):
            answered = ask("ping", socket, timeout=2 * timeout + 5, node=node, patience=timeout)["links"]
            for link in answered:
                samples[link["rail"], link["kind"], link["index"]].append(link["rtt_us"])
            if not any(link["rtt_us"] is not None for link in answered):
                break
        peers = ask("status", socket)["peers"]
    down = [
        link for peer in peers if peer["node"] == node for link in peer["links"] if link["state"] == "down"
    ]
    summaries = {key: _summary(key, times) for key, times in samples.items()}
    for link in down:
        key = link["rail"], link["kind"], link["index"]
        summaries[key] = _summary(key, samples[key]) | {"state": "down", "reason": link["reason"]}
    links = [summaries[key] for key in sorted(summaries)]
    common.print_json({"node": node, "links": links}) if as_json else _show(links)
    sys.exit(0 if links and not down and not any(link["lost"] for link in links) else common.PROBLEM)


def _summary(key: tuple[str, str, int], samples: list[int | None]) -> dict[str, Any]:
    times = [time for time in samples if time is not None]
    return dict(zip(("rail", "kind", "index"), key, strict=True)) | {
        "state": "up",
        "sent": len(samples),
        "lost": len(samples) - len(times),
        "rtt_us": statistics.median_low(times) if times else None,
        "min_us": min(times, default=None),
        "max_us": max(times, default=None),
    }


def _show(links: list[dict[str, Any]]) -> None:
    table = common.table("RAIL", "KIND", ">LINK", ">MIN", ">MEDIAN", ">MAX", ">ANSWERED", "")
    for link in links:
        times = [
            "" if link[key] is None else micros_text(link[key]) for key in ("min_us", "rtt_us", "max_us")
        ]
        answered = Text(f"{link['sent'] - link['lost']}/{link['sent']}", "red" if link["lost"] else "")
        trouble = Text(f"down: {plain(link['reason'])}", "red") if "reason" in link else ""
        table.add_row(plain(link["rail"]), link["kind"], str(link["index"]), *times, answered, trouble)
    common.console().print(table)
