"""Both ends of `fabricctl bench`. The far node's daemon runs this module as the end that answers."""

import statistics
import struct
import sys
import time
from typing import Final

import nodefabric
import nodefabric.sync
from nodefabric.sync import Endpoint

ORDER: Final = struct.Struct("<3I")  # size, window and rounds; 0 rounds ends the run
MAX_WINDOW_BYTES: Final = 64 << 20
MAX_WINDOW: Final = 64
BATCH_TIME: Final = 0.02
TIMEOUT: Final = 30.0
LIFETIME: Final = 300.0


def measure(
    endpoint: Endpoint, peer: str, size: int, window: int, seconds: float, shared: bool = False
) -> float:
    """The median seconds per message. A window of 0 is ping-pong. `shared` buffers come from `alloc()`."""
    data = endpoint.alloc(size) if shared else bytearray(size)
    end, rounds, times = time.monotonic() + seconds, 1, list[float]()
    while len(times) < 2 or time.monotonic() < end:
        endpoint.send(peer, ORDER.pack(size, window, rounds), tag=shared)
        endpoint.recv(source=peer)
        began = time.perf_counter()
        for _ in range(rounds):
            if window:
                endpoint.wait_all([endpoint.isend(peer, data) for _ in range(window)])
            else:
                endpoint.send(peer, data)
            endpoint.recv_into(data, source=peer)
        spent = time.perf_counter() - began
        times.append(spent / rounds / (window or 2))
        rounds = max(1, min(4 * rounds, round(rounds * BATCH_TIME / spent)))
    return statistics.median(times[1:])  # the first batch also paid for page faults


def dismiss(endpoint: Endpoint, peer: str) -> None:
    endpoint.send(peer, ORDER.pack(0, 0, 0))


def answer(endpoint: Endpoint, peer: str) -> None:
    """The far end. Any user can start it as the daemon's user, so it only echoes, in bounded memory."""
    shape, buffers, order = None, [], bytearray(ORDER.size)
    while True:
        shared = endpoint.recv_into(order, source=peer, timeout=TIMEOUT).tag
        size, window, rounds = ORDER.unpack(order)
        if not rounds or window > MAX_WINDOW or size * (window or 1) > MAX_WINDOW_BYTES:
            return
        if shape != (size, window, shared):
            shape = size, window, shared
            buffers = [
                endpoint.alloc(size) if shared else memoryview(bytearray(size)) for _ in range(window or 1)
            ]
        endpoint.send(peer, b"")
        for _ in range(rounds):
            if window:
                endpoint.wait_all([endpoint.irecv_into(buffer, source=peer) for buffer in buffers])
                endpoint.send(peer, b"")
            else:
                endpoint.recv_into(buffers[0], source=peer)
                endpoint.send(peer, buffers[0])


if __name__ == "__main__":
    import signal

    signal.alarm(round(LIFETIME))
    socket, name, caller = sys.argv[1:]
    try:
        with nodefabric.sync.open(name, socket=socket) as own:
            answer(own, caller)
    except (nodefabric.FabricError, TimeoutError) as error:
        sys.exit(f"bench for {caller}: {error}")
