"""The client that callgrind watches: hops.py SOCKET NAME PEER.

It reads orders from stdin, a byte each. `i` and `r` are a hop with recv_into() and with recv(), and `m` marks
a point in the profile. Any other byte does nothing. Each order is answered with a byte on stdout.
"""

import os
import sys

import nodefabric.sync

socket, name, peer = sys.argv[1:]
data = bytearray(8)
with nodefabric.sync.open(name, socket=socket) as endpoint:
    while order := os.read(0, 1):
        if order == b"i":
            endpoint.recv_into(data, source=peer)
            endpoint.send(peer, data)
        elif order == b"r":
            endpoint.recv(source=peer)
            endpoint.send(peer, data)
        elif order == b"m":
            os.getppid()
        os.write(1, order)
