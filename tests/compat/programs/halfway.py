"""`halfway.py ROLE PEER` is one end of a transfer that stands still, since its sender has stopped itself."""

import os
import signal
import sys

from common import MIB, PATIENCE, check, content

import nodefabric

role, peer = sys.argv[1:]
with nodefabric.sync.open(role) as ep:
    if role == "sender":
        send = ep.isend(peer, content(0, 16 * MIB))
        ep.recv(peer)
        os.kill(os.getpid(), signal.SIGSTOP)
        send.wait(PATIENCE)
    else:
        ep.probe(peer, 0)
        ep.send(peer, b"")
        sys.stdin.readline()
        receive = ep.irecv(peer, 0)
        assert not receive.cancel()
        print("matched", flush=True)
        check(receive.wait(), 0, 16 * MIB)
