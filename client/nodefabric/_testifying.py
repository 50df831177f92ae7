"""Answers `fabricctl why` for one endpoint, on its background thread."""

from __future__ import annotations

import time
from typing import Final

import msgspec

from fabric_core.client import requests
from fabric_core.client.requests import Arrival, Request
from fabric_core.control import Body
from fabric_core.limits import SECOND
from fabric_core.matching import ANY
from fabric_core.native.system import clock
from fabric_core.waits import MAX_GROUPS, MAX_LABEL, Kind, Queued, Wait, WaitReport
from nodefabric._engine import Engine

KINDS: Final[dict[int, Kind]] = {
    requests.SENDING: "send",
    requests.RECEIVING: "receive",
    requests.PROBING: "probe",
    requests.CLAIMING: "probe",
    requests.WATCHING: "lost",
    requests.FLUSHING: "flush",
}
STANDING: Final = "watch"  # starts the label of a receive that a library keeps posted for bad news


def testify(engine: Engine) -> Body:
    engine.poll()
    pending = engine.pending()
    awaited = {request.label for request in pending if request.waiters and request.label}
    waits: dict[object, Wait] = {}
    unbuffered = set(engine.session.sender.unbuffered.items())
    omitted = 0
    for request in sorted(pending, key=lambda request: not request.waiters):
        if request.kind not in KINDS or request.label.startswith(STANDING):
            continue
        key = request.kind, request.contact, request.tag, request.context
        if key in waits:
            waits[key].count += 1
        elif len(waits) < MAX_GROUPS:
            waits[key] = _wait(
                request, request.waiters > 0 or request.label in awaited, request in unbuffered
            )
        else:
            omitted += 1
    ranks = {contact for contact in list(engine.session.directory.contacts.values()) if contact.rank >= 0}
    testimony = WaitReport(
        list(waits.values()),
        _queued(engine.unexpected()),
        omitted,
        engine.desk.finishes,
        time.process_time() - time.thread_time(),
        next((contact.address.partition("/")[2].rpartition(".")[0] for contact in ranks), ""),
        len(ranks),
    )
    body: Body = msgspec.to_builtins(testimony)
    return body


def _wait(request: Request, blocked: bool, unbuffered: bool) -> Wait:
    contact, arrival = request.contact, request.arrival
    if arrival is not None and arrival.life is not None:
        contact = arrival.life.contact
    return Wait(
        KINDS[request.kind],
        request.order,
        (clock() - request.since) / SECOND,
        peer=None if contact is None else contact.address,
        tag=None if request.tag == ANY or request.kind > requests.CLAIMING else request.tag,
        context=request.context,
        size=request.size,
        label=request.label[:MAX_LABEL],
        blocked=blocked,
        absent=contact is not None and request.order in contact.unbound,
        matched=request.matched or arrival is not None,
        held_back=unbuffered and not request.matched,
    )


def _queued(arrivals: list[Arrival]) -> list[Queued]:
    groups: dict[object, Queued] = {}
    for arrival in arrivals:
        key = arrival.source, arrival.tag, arrival.context
        if key in groups:
            groups[key].count += 1
        elif len(groups) < MAX_GROUPS and arrival.life is not None:
            groups[key] = Queued(arrival.life.contact.address, arrival.tag, arrival.context)
    return list(groups.values())
