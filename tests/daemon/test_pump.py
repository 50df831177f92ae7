"""The pump with a real node and link, in states that a daemon passes through too briefly to be caught in."""

import socket

from fabric_core.node.node import Node
from fabric_core.node.peers import join
from fabric_core.node.state import Settings
from fabricd.pump import Pump
from fabricd.rails.tcp_link import TcpLink


async def test_a_link_may_end_while_the_pump_reads_it_blindly():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        node = Node("a", 1, Settings())
        pump = Pump(node, 0)
        link = TcpLink(server.accept()[0], pump)
        join(node.peer("b"), link, 2, 0)
        link.start()
        link.serve(True, False)
    assert pump.favourite is not None
    pump._holding = True
    pump._resume()
    pump.stop()
    assert link.failure == "closed by the peer"
