"""Every target, with the number of seeds that the tests give it."""

from fuzz import clients, forgers, links, messages, peers

TARGETS = {
    "frames": (peers.frames, 300),
    "datagrams": (peers.datagrams, 300),
    "records": (forgers.records, 500),
    "sealed-datagrams": (forgers.datagrams, 40),
    "ring": (clients.ring, 300),
    "links": (links.pairs, 200),
    "handshake": (messages.handshake, 3000),
    "control": (messages.control, 3000),
    "snapshots": (messages.snapshots, 3000),
}
