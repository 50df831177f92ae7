"""Lays a daemon's status out for a person, and says what in it is a problem."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fabric_core.reasons import cause_of
from fabricctl.common import bytes_text, micros_text, plain, table

Status = dict[str, Any]
LinkKey = tuple[str, str, int]
Rates = dict[LinkKey, tuple[float, float]]

ROWS = 24  # the most rows of healthy links, and of endpoints; the rest are only counted
NAMED = 4  # the most links that are named for one cause of failure
STYLES = {"up": "green", "idle": "dim", "down": "bold red"}


def problems(status: Status) -> list[str]:
    found: list[str] = list(status["problems"])
    found += [f"rail {rail['name']} is down" for rail in status["rails"] if rail["state"] == "down"]
    if status["short_of_memory"]:
        found.append("the daemon is short of memory and takes no new messages: raise its limit")
    for peer in status["peers"]:
        if peer["state"] == "down":
            # An unlisted node, which some program once reached by name, may leave without harm.
            found += [f"peer {peer['node']} is down"] if peer.get("listed", True) else []
        else:
            rails = {link["rail"]: None for link in peer["links"] if link["state"] == "down"}
            found += [f"a link to {peer['node']} on {rail} is down" for rail in rails]
    return found


def link_rates(before: Status, after: Status, seconds: float) -> Rates:
    """Bytes per second, sent and received, of each link that is in both reports."""
    earlier = {key: link for peer in before["peers"] for key, link in keyed_links(peer)}

    def rate(key: LinkKey, link: Status, counter: str) -> float:
        grown: int = link[counter] - earlier[key][counter]
        return (grown if grown >= 0 else int(link[counter])) / seconds  # a new connection counts from 0

    return {
        key: (rate(key, link, "tx_bytes"), rate(key, link, "rx_bytes"))
        for peer in after["peers"]
        for key, link in keyed_links(peer)
        if key in earlier
    }


def keyed_links(peer: Status) -> Iterator[tuple[LinkKey, Status]]:
    seen: Counter[str] = Counter()
    for link in peer["links"]:
        yield (peer["node"], link["rail"], seen[link["rail"]]), link
        seen[link["rail"]] += 1


def render(status: Status, rates: Rates | None = None, everything: bool = False) -> RenderableType:
    rows = None if everything else ROWS
    parts: list[RenderableType] = [_headline(status)]
    for section in (_rails(status), _peers(status, rates, rows), _endpoints(status, rows)):
        if section.row_count:
            parts += ["", section]
        if section.caption:
            parts.append(Text(str(section.caption), "dim"))
            section.caption = None
    if causes := list(_causes(status)):
        parts += ["", *causes]
    notices = status.get("notices", []) + ([] if status["compiled"] else ["this install is not compiled"])
    if notices:
        parts += ["", *(Text(plain(f"note: {notice}"), "dim") for notice in notices)]
    return Group(*parts)


def _headline(status: Status) -> Text:
    found = problems(status)
    verdict = "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
    up = sum(peer["state"] != "down" for peer in status["peers"])
    counts = (
        f"peers {up} of {len(status['peers'])}, endpoints {len(status['endpoints'])}, pid {status['pid']}"
    )
    return Text.assemble(
        (f"node {status['node']}: ", "bold"),
        (plain(verdict), STYLES["down"]) if found else ("healthy", STYLES["up"]),
        (f"  ({counts})", "dim"),
    )


def _causes(status: Status) -> Iterator[Text]:
    """A line for each cause of failure, however many rails, links and peers it has brought down."""
    down: dict[str, dict[str, None]] = {}
    rails = {rail["name"]: rail["reason"] for rail in status["rails"] if rail.get("reason")}
    for name, reason in rails.items():
        down.setdefault(reason, {})[f"rail {name}"] = None
    for peer in status["peers"]:
        if not peer["links"] and peer.get("reason"):
            down.setdefault(peer["reason"], {})[f"peer {peer['node']}"] = None
        for link in peer["links"]:
            if link.get("reason") and link["rail"] not in rails:
                where = f" ({link['address']})" if link.get("address") else ""
                victim = f"{peer['node']} on {link['rail']}{where}"
                down.setdefault(cause_of(link["reason"]), {})[victim] = None
    for cause, victims in down.items():
        more = f" and {len(victims) - NAMED} more" * (len(victims) > NAMED)
        yield Text.assemble((plain(", ".join(list(victims)[:NAMED]) + more), "red"), ": ", plain(cause))


def _state(entry: Status) -> Text:
    marks = [mark for mark in ("drained", "suspect") if entry.get(mark) and entry["state"] == "up"]
    state = marks[0] if marks else entry["state"]
    return Text(state, STYLES.get(state, "yellow"))


def _rails(status: Status) -> Table:
    rails = table("RAIL", "KIND", "STATE", "WHERE")
    for rail in status["rails"]:
        rails.add_row(plain(rail["name"]), rail["kind"], _state(rail), plain(rail.get("address") or ""))
    return rails


def _peers(status: Status, rates: Rates | None, rows: int | None) -> Table:
    traffic = (">SENT", ">RECEIVED") if rates is None else (">SENDING", ">RECEIVING")
    peers = table("PEER", "STATE", "RAIL", "LINK", "ENCRYPTED", ">RTT", *traffic)

    def urgency(peer: Status) -> tuple[bool, float]:
        return peer["state"] == "up", -sum(sum((rates or {}).get(key, ())) for key, _ in keyed_links(peer))

    crowded = rows is not None and sum(len(peer["links"]) for peer in status["peers"]) > rows
    ordered = sorted(status["peers"], key=urgency) if crowded else status["peers"]
    for shown, peer in enumerate(ordered):
        if rows is not None and peers.row_count >= rows and peer["state"] == "up":
            peers.caption = f"and {len(ordered) - shown} more peers, all up (--all lists them)"
            break
        lead: list[RenderableType] = [peer["node"], _state(peer)]
        if not peer["links"]:
            peers.add_row(*lead)
        for key, link in keyed_links(peer):
            if rates is None:
                amounts = [bytes_text(link["tx_bytes"]), bytes_text(link["rx_bytes"])]
            else:
                # A link has no rates until it has been seen twice.
                amounts = [f"{bytes_text(rate)}/s" for rate in rates.get(key, ())]
            rtt = micros_text(link["rtt_us"]) if link["state"] == "up" and link["rtt_us"] else ""
            encrypted = "" if link["state"] != "up" else "yes" if link["encrypted"] else "no"
            peers.add_row(*lead, plain(link["rail"]), _state(link), encrypted, rtt, *amounts)
            lead = ["", ""]
    return peers


def _endpoints(status: Status, rows: int | None) -> Table:
    endpoints = table("ENDPOINT", ">PID", ">POSTED", ">UNEXPECTED", ">LINKED")
    ordered = sorted(status["endpoints"], key=lambda each: (-each["unexpected"], each["name"]))
    for each in ordered[:rows]:
        # An older daemon that has not been restarted yet lacks this field.
        linked = len(each.get("linked_to", ()))
        counts = (f"{count:,}" for count in (each["posted"], each["unexpected"], linked))
        endpoints.add_row(plain(each["name"]), str(each["pid"]), *counts)
    if left := len(ordered) - endpoints.row_count:
        endpoints.caption = f"and {left} more endpoints (--all lists them)"
    return endpoints
