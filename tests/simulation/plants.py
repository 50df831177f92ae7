"""Bugs to plant in the core, one at a time, to show that the simulator finds their kind."""

from typing import NamedTuple


class Plant(NamedTuple):
    bug: str
    file: str
    right: str
    wrong: str
    run: str = "story"  # or one of `scenes`


PLANTS = {
    "early-datagram-reuse": Plant(
        "a datagram's buffer is free once acknowledged, though the NIC has yet to read it",
        "datagram/buffers.py",
        "if not buffer.needed and not buffer.posted:",
        "if not buffer.needed and buffer not in self._idle[: self._depth]:",
        "crossing_connects",
    ),
    "early-frame-reuse": Plant(
        "a frame's payload is free once acknowledged, though another link has yet to read it",
        "wire/frames.py",
        "if self.acknowledged and not self.readers:",
        "if self.acknowledged:",
        "late_acks",
    ),
    "assert-on-stray": Plant(
        "a welcome that answers no call trips an assertion",
        "datagram/handshake.py",
        "if (call := self.named.get(name)) is None:",
        'assert name in self.named, "unexpected endpoint id"\n        if (call := self.named[name]) is None:',
        "stray_hellos",
    ),
    "stale-handshake": Plant(
        "a handshake from an earlier epoch or life is admitted",
        "node/node.py",
        "if stale or not theirs.incarnation",
        "if not theirs.incarnation",
        "late_proof",
    ),
    "announce-before-ready": Plant(
        "a name that opens just after a peer asked for it is never announced",
        "node/directory.py",
        "if key in self.awaited:",
        "if False:",
    ),
    "short-sequence": Plant(
        "sequence numbers wrap at 16 bits",
        "trunk/sequence.py",
        "frame.seq = self.next",
        "frame.seq = self.next & 0xFFFF",
    ),
    "parked-as-another-kind": Plant(
        "a frame that came early is dispatched as the kind of the one before it",
        "trunk/trunk.py",
        "self._sink.dispatch(turn)",
        "turn.kind = frame.kind; self._sink.dispatch(turn)",
    ),
    "empty-fragment": Plant(
        "an empty message that waits at its sender is never pulled",
        "node/receiving.py",
        "self.asked = -1",
        "self.asked = 0",
        "interrupted",
    ),
    "late-landing": Plant(
        "a buffer is given back while a NIC may still write to it",
        "trunk/trunk.py",
        "if link.landings:",
        "if False:",
        "interrupted",
    ),
    "lost-wake-up": Plant(
        "a writer that waits for room in a ring is never told",
        "ring/ring.py",
        "self._arena.publish(self._words + WANTS_ROOM, 1)",
        "pass",
        "retries",
    ),
    "send-to-old-life": Plant(
        "a send is bound to a life whose end lies unread in the ring",
        "endpoint/requests.c",
        "if (ring_ready(&s->inbound)) session_catch_up(s);",
        "",
        "new_life",
    ),
    "overtaking": Plant(
        "a receive finishes though an earlier one may yet need its message",
        "protocol/internal.h",
        "return earlier && earlier->order < receive->envelope.order;",
        "return false;",
        "taken_back",
    ),
    "trace-of-a-time-out": Plant(
        "a send that may time out is written straight to its receiver's buffer",
        "protocol/receive_transfer.c",
        "bool revocable = message->flags & F_TIMED;",
        "bool revocable = false;",
        "taken_back",
    ),
    "ring-overtakes-daemon": Plant(
        "a direct ring is used again with no mark behind the daemon's last message",
        "protocol/send.c",
        "if (life->out) life->out->state = RING_BYPASSED;",
        "",
        "routes",
    ),
    "daemon-overtakes-ring": Plant(
        "a message through the daemon is taken before those in its sender's direct ring",
        "progress/reading.c",
        "if (life && life->in && !read_direct_ring(s, step, life->in)) break;",
        "",
        "routes",
    ),
    "link-overtakes-daemon": Plant(
        "a record on a direct link is taken before the mark behind the daemon's last message",
        "progress/link_records.c",
        "record->flags & F_MARKED && record->handle > pair->marked",
        "false",
        "linked",
    ),
    "log-dies-with-its-sender": Plant(
        "what a killed sender's direct links had yet to carry is not replayed",
        "node/direct_links.py",
        "with contextlib.suppress(ProtocolError):\n                        pair.replay()",
        "pass",
        "linked",
    ),
    "chunks-lost-with-a-link": Plant(
        "a large message goes on through the daemon from its last byte written, not its last acknowledged",
        "direct_link/sending.c",
        "if (send) send->progress = min(send->progress, flight->offset);",
        "",
        "linked",
    ),
    "daemon-overtakes-link": Plant(
        "a message goes through the daemon with no replay of the log ahead of it",
        "direct_link/sending.c",
        "outbox_put_simple(s, R_REPLAY, pair->life, 0, 0);",
        ";",
        "linked",
    ),
    "put-back-last": Plant(
        "the message of an interrupted receive goes to the end of the queue",
        "protocol/withdraw.c",
        "message->envelope.order = receive->progress;",
        "message->envelope.order = ++s->arrivals;",
    ),
    "silent-discard": Plant(
        "a sender is not told that its returned sends were discarded",
        "node/channel.py",
        "FAILED if self.sender.any_returned() else 0",
        "0",
    ),
    "bundle-for-another": Plant(
        "a short message joins the frame ahead of it, which is for another receiver",
        "node/eager.py",
        " and last.target == target:",
        ":",
    ),
    "unswept-sends": Plant(
        "a dead channel is swept for one slice only",
        "node/channel.py",
        "if channel.unswept() or channel.over():",
        "if channel.over() and not channel.unswept():",
    ),
    "stopped-senders-block": Plant(
        "a flow gets no stride while stopped senders have claimed every bounce buffer",
        "node/receiving.py",
        "has_room(self.staged) or not self.staged",
        "has_room(self.staged)",
        "stopped_senders",
    ),
    "uncharged-bounce-buffers": Plant(
        "an arena's bounce buffers are used whatever room their user has",
        "node/bounce_buffers.py",
        " and self._account.can_spare():",
        ":",
    ),
    "offer-kept-for-the-stopped": Plant(
        "the offers of sends that timed out pile up for a client that does not read",
        "node/receiving.py",
        "flags & REFUSED and self._arena.completions.retract(ticket)",
        "False",
        "retries",
    ),
    "offer-kept-in-the-lane": Plant(
        "the offers of sends that timed out pile up behind a link that is down",
        "node/egress.py",
        "            self._cancel_pairs()",
        "",
        "retries",
    ),
    "record-dropped-for-memory": Plant(
        "a record that finds the daemon short of memory is lost",
        "node/node.py",
        "reader.unread()",
        "pass",
    ),
    "frame-dropped-for-memory": Plant(
        "a frame that finds the daemon short of memory is acknowledged all the same",
        "node/peer.py",
        'link.fail("this daemon is short of memory")',
        "pass",
    ),
    "push-without-receipt": Plant(
        "a pushed message is received, and its sender never gets the budget back",
        "protocol/receive_transfer.c",
        "message->receipt = BY_DAEMON;",
        "",
        "ahead",
    ),
    "forgotten-resend": Plant(
        "a restored daemon does not send its unacknowledged frames again",
        "snapshot/rebuild.py",
        "peer.trunk.scheduler.retransmits.push(frame)",
        "pass",
    ),
}
