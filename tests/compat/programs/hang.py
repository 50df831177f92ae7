"""`hang.py NAME PEER` sends the peer tag 7, and waits for ever for tag 8 from it."""

import sys

import nodefabric

name, peer = sys.argv[1:]
with nodefabric.sync.open(name) as ep:
    ep.send(peer, b"hello", 7)
    ep.probe(peer, 7)
    request = ep.irecv(peer, 8)
    print("waiting", flush=True)
    request.wait()
