"""Answers `fabricctl why` for one endpoint, on its background thread."""

from __future__ import annotations

import time
from collections import Counter
from itertools import islice
from typing import Final

import msgspec

from fabric_core.control import Body
from fabric_core.waits import MAX_GROUPS, MAX_LABEL, Kind, Queued, Wait, WaitReport
from nodefabric._core import ANY, CLAIM, FLUSH, PROBE, RECEIVE, SEND, WATCH, Core

KINDS: Final[dict[int, Kind]] = {
    SEND: "send",
    RECEIVE: "receive",
    PROBE: "probe",
    CLAIM: "probe",
    WATCH: "lost",
    FLUSH: "flush",
}
STANDING: Final = "watch"  # starts the label of a receive that a library keeps posted for bad news


def describe(core: Core) -> Body:
    core.poll()
    pending = core.pending()
    awaited = {request.label for request in pending if request.waiters and request.label}
    waits: dict[object, Wait] = {}
    omitted = 0
    for request in sorted(pending, key=lambda request: not request.waiters):
        if request.kind not in KINDS or request.label.startswith(STANDING):
            continue
        key = request.kind, request.contact, request.tag, request.context
        if key in waits:
            waits[key].count += 1
        elif len(waits) < MAX_GROUPS:
            waits[key] = Wait(
                KINDS[request.kind],
                tag=None if request.tag == ANY or request.kind > CLAIM else request.tag,
                context=request.context,
                size=request.size,
                label=request.label[:MAX_LABEL],
                blocked=request.waiters > 0 or request.label in awaited,
                **request.inspect(),
            )
        else:
            omitted += 1
    groups = islice(Counter(core.unexpected()).items(), MAX_GROUPS)
    report = WaitReport(
        list(waits.values()),
        [Queued(*envelope, count) for envelope, count in groups],
        omitted,
        core.finishes,
        time.process_time() - time.thread_time(),
        core.ranks[0].address.partition("/")[2].rpartition(".")[0] if core.ranks else "",
        len(core.ranks),
    )
    body: Body = msgspec.to_builtins(report)
    return body
