"""Judges a whole history, once every program that still lives has received all that it can and flushed."""

from collections import defaultdict

from nodefabric import PeerLost
from nodefabric._libnf.core import CLAIM, FLUSH, RECEIVE, SEND
from simulation.world import require


def audit(ledger):
    streams = defaultdict(list)
    for send in ledger.sends.values():
        streams[send.program, send.address].append(send)
    for sends in streams.values():
        _check_order(ledger, sends)
        for send in sends:
            if send.taker is None and send.succeeded():
                _check_loss(ledger, send, sends)
            elif send.taker is not None and send.taker.succeeded():
                _check_delivery(ledger, send)
    for lives in ledger.lives.values():
        for program in lives:
            for call in program.calls:
                if call.kind == RECEIVE and call.finished and call.buffer is not None:
                    require(
                        ledger.is_marked(call), "promise 4: the buffer of {} was written afterwards", call
                    )


def _matcher(send):
    """The call that took the message out of the queue."""
    return send.taker.claim or send.taker


def _may_have_held(program, send, during=None):
    """Whether a call that never delivered the message may have had it, perhaps `during` another call."""
    for call in program.calls:
        holds = call.kind == CLAIM or (call.kind == RECEIVE and (call.timed_out or not call.finished))
        if holds and call.fits(send):
            if during is None:
                return True
            over = call.kind == RECEIVE and 0 < call.finished < during.posted
            if call.posted < during.finished and not over:
                return True
    return False


def _check_order(ledger, sends):
    latest = 0
    for position, send in enumerate(sends):
        if send.taker is None:
            continue
        receive = _matcher(send)
        for earlier in sends[:position] if latest > receive.posted else ():
            if earlier.taker is None or earlier.taker.program is not receive.program:
                continue
            other = _matcher(earlier)
            if other.posted > receive.posted and receive.fits(earlier):
                excused = _may_have_held(receive.program, earlier, receive)
                require(excused, "promise 1: in {}, {} overtook {}", receive, send, earlier)
        latest = max(latest, receive.posted)


def _check_delivery(ledger, send):
    refused = send.timed and send.timed_out and send.request.cancelled
    require(not refused, "promise 4: {} timed out, and was delivered", send)
    if send.program is not ledger.lives[send.program.address][0] or not send.succeeded():
        return
    program = send.taker.program
    for call in program.calls:
        failed = call.finished and call.request.error is not None and call.message is None
        if failed and call.fits(send) and call.finished < _matcher(send).posted:
            used = (
                ledger.is_doomed(program.address, send.program.address) or call.posted < send.program.opened
            )
            excused = used or _may_have_held(program, send, call)
            require(excused, "promise 5: {} failed, though {} had survived", call, send)


def _reports(send):
    """The calls that told the sender, after a send had returned, that its receiver was lost."""
    return [
        call
        for call in send.program.calls
        if call.kind in (SEND, FLUSH)
        and call.finished > send.finished
        and isinstance(call.request.error, PeerLost)
        and call.request.error.address == send.address
    ]


def _check_loss(ledger, send, sends):
    """The send has returned, and nobody has received it."""
    lives = [life for life in ledger.lives[send.address] if life.opened < send.finished]
    target = ledger.targets.get(send.life, lives[0] if len(lives) == 1 else None)
    alive = target is not None and not target.ended
    require(not alive or ledger.split_since(send), "promise 3: {} was lost", send)
    later = [
        other for other in sends if other.posted > send.posted and other.taker and other.taker.succeeded()
    ]
    for other in later:
        receive = _matcher(other)
        if other.life == send.life and receive.fits(send):
            require(_may_have_held(receive.program, send, receive), "promise 3: {} skipped {}", receive, send)
    if any(_may_have_held(life, send) for life in lives):
        return
    reports = _reports(send)
    require(reports or send.program.ended, "promise 3: {} was discarded, and its sender never told", send)
    for other in later:
        if other.life != send.life:
            told = any(call.posted < other.posted or call.finished < other.finished for call in reports)
            require(told or not other.finished, "promise 3: a silent gap between {} and {}", send, other)
    flushes = (call for call in send.program.calls if call.kind == FLUSH and call.posted > send.posted)
    if alive and not reports:
        require(not any(flush.succeeded() for flush in flushes), "{} was flushed, and then lost", send)
