"""One end of a measured pair, the same for every transport: pair.py TRANSPORT CORE,CORE [RANK WHERE...].

Rank 0 reads work from stdin, a line of `SIZE WINDOW SECONDS` each, and prints what it measured as JSON.
A window of 0 is ping-pong. Otherwise rank 0 sends that many messages, and waits for a reply.
"""

import json
import os
import statistics
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any

ORDER = struct.Struct("3q")  # size, window, rounds; no rounds means the end
BATCH_TIME = 0.02
CURVE_SECRET = b"0123456789" * 4  # in Z85


class Transport:
    """A transport, driven as its users would drive it. Each loop holds only the transport's own calls."""

    def buffer(self, size: int) -> Any:
        return bytearray(size)

    def tell(self, data: bytes) -> None:
        raise NotImplementedError

    def hear(self) -> bytes:
        raise NotImplementedError

    def ping(self, rounds: int, data: Any) -> None:
        raise NotImplementedError

    def pong(self, rounds: int, data: Any) -> None:
        raise NotImplementedError

    def push(self, rounds: int, buffers: list[Any]) -> None:
        raise NotImplementedError

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        raise NotImplementedError


class Mpi(Transport):
    def __init__(self, rank: int) -> None:
        from mpi4py import MPI

        self.world, self.wait_all, self.peer = MPI.COMM_WORLD, MPI.Request.Waitall, 1 - rank

    def tell(self, data: bytes) -> None:
        self.world.Send(data, self.peer)

    def hear(self) -> bytes:
        self.world.Recv(data := bytearray(ORDER.size), self.peer)
        return bytes(data)

    def ping(self, rounds: int, data: Any) -> None:
        send, receive, peer = self.world.Send, self.world.Recv, self.peer
        for _ in range(rounds):
            send(data, peer)
            receive(data, peer)

    def pong(self, rounds: int, data: Any) -> None:
        send, receive, peer = self.world.Send, self.world.Recv, self.peer
        for _ in range(rounds):
            receive(data, peer)
            send(data, peer)

    def push(self, rounds: int, buffers: list[Any]) -> None:
        send, peer = self.world.Isend, self.peer
        for _ in range(rounds):
            self.wait_all([send(data, peer) for data in buffers])
            self.hear()

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        receive, peer = self.world.Irecv, self.peer
        for _ in range(rounds):
            self.wait_all([receive(data, peer) for data in buffers])
            self.tell(b"")


class Fabric(Transport):
    def __init__(self, rank: int, socket: str, name: str, peer: str) -> None:
        import nodefabric.sync

        self.endpoint, self.peer = nodefabric.sync.open(name, socket=socket), peer

    def tell(self, data: bytes) -> None:
        self.endpoint.send(self.peer, data)

    def hear(self) -> bytes:
        return bytes(self.endpoint.recv(source=self.peer).data)

    def ping(self, rounds: int, data: Any) -> None:
        send, receive, peer = self.endpoint.send, self.endpoint.recv_into, self.peer
        for _ in range(rounds):
            send(peer, data)
            receive(data, source=peer)

    def pong(self, rounds: int, data: Any) -> None:
        send, receive, peer = self.endpoint.send, self.endpoint.recv_into, self.peer
        for _ in range(rounds):
            receive(data, source=peer)
            send(peer, data)

    def push(self, rounds: int, buffers: list[Any]) -> None:
        send, peer = self.endpoint.isend, self.peer
        for _ in range(rounds):
            self.endpoint.wait_all([send(peer, data) for data in buffers])
            self.hear()

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        receive, peer = self.endpoint.irecv_into, self.peer
        for _ in range(rounds):
            self.endpoint.wait_all([receive(data, source=peer) for data in buffers])
            self.tell(b"")


class FabricAlloc(Fabric):
    def buffer(self, size: int) -> Any:
        return self.endpoint.alloc(size)


class FabricArrayBytes(Fabric):
    """A NumPy array, one at a time, into memory that the receive provides."""

    def buffer(self, size: int) -> Any:
        import numpy

        return memoryview(numpy.empty(size, numpy.uint8))

    def calls(self) -> tuple[Any, Any]:
        return self.endpoint.send, self.endpoint.recv

    def push(self, rounds: int, buffers: list[Any]) -> None:
        send, _ = self.calls()
        for _ in range(rounds):
            for data in buffers:
                send(self.peer, data.obj.view("f8"))
            self.hear()

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        _, receive = self.calls()
        for _ in range(rounds):
            for _ in buffers:
                receive(self.peer)
            self.tell(b"")


class FabricArrayObject(FabricArrayBytes):
    def calls(self) -> tuple[Any, Any]:
        return self.endpoint.send_object, self.endpoint.recv_object


class Zmq(Transport):
    curve = False

    def __init__(self, rank: int, address: str) -> None:
        import zmq

        self.socket = _zmq_socket(zmq.Context(), rank, address, self.curve)
        self.tell, self.hear = self.socket.send, self.socket.recv

    def ping(self, rounds: int, data: Any) -> None:
        send, receive = self.socket.send, self.socket.recv
        for _ in range(rounds):
            send(data)
            receive()

    def pong(self, rounds: int, data: Any) -> None:
        send, receive = self.socket.send, self.socket.recv
        for _ in range(rounds):
            receive()
            send(data)

    def push(self, rounds: int, buffers: list[Any]) -> None:
        send, copy = self.socket.send, len(buffers[0]) < 65536
        for _ in range(rounds):
            for data in buffers:
                send(data, copy=copy)
            self.hear()

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        receive, copy = self.socket.recv, len(buffers[0]) < 65536
        for _ in range(rounds):
            for _ in buffers:
                receive(copy=copy)
            self.tell(b"")


class ZmqCurve(Zmq):
    curve = True


def _zmq_socket(context: Any, rank: int, address: str, curve: bool = False) -> Any:
    import zmq

    socket = context.socket(zmq.PAIR)
    if curve and rank:
        socket.curve_server, socket.curve_secretkey = True, CURVE_SECRET
    elif curve:
        socket.curve_serverkey = zmq.curve_public(CURVE_SECRET)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    (socket.bind if rank else socket.connect)(address)
    return socket


class Awaited(Transport):
    """A transport on asyncio, which is `await send(data)` and `await receive()`."""

    send: Any
    receive: Any

    def __init__(self) -> None:
        import uvloop

        self.run = uvloop.new_event_loop().run_until_complete

    def tell(self, data: bytes) -> None:
        self.run(self._rounds(1, [data], 0))

    def hear(self) -> bytes:
        message = self.run(self._rounds(1, [], 1))
        return bytes(getattr(message, "data", message))

    def ping(self, rounds: int, data: Any) -> None:
        self.push(rounds, [data])

    def pong(self, rounds: int, data: Any) -> None:
        self.run(self._answer(rounds, 1, data))

    def push(self, rounds: int, buffers: list[Any]) -> None:
        self.run(self._rounds(rounds, buffers, 1))

    def pull(self, rounds: int, buffers: list[Any]) -> None:
        self.run(self._answer(rounds, len(buffers), b""))

    async def _rounds(self, rounds: int, buffers: list[Any], replies: int) -> Any:
        send, receive, reply = self.send, self.receive, None
        for _ in range(rounds):
            for data in buffers:
                await send(data)
            if replies:
                reply = await receive()
        return reply

    async def _answer(self, rounds: int, window: int, reply: Any) -> None:
        send, receive = self.send, self.receive
        for _ in range(rounds):
            for _ in range(window):
                await receive()
            await send(reply)


class FabricAsyncio(Awaited):
    def __init__(self, rank: int, socket: str, name: str, peer: str) -> None:
        import functools

        import nodefabric

        async def opened() -> Any:
            return await nodefabric.open(name, socket=socket)

        super().__init__()
        self.endpoint = self.run(opened())
        self.send, self.receive = functools.partial(self.endpoint.send, peer), self.endpoint.recv


class ZmqAsyncio(Awaited):
    def __init__(self, rank: int, address: str) -> None:
        import zmq.asyncio

        super().__init__()
        self.socket = _zmq_socket(zmq.asyncio.Context(), rank, address)
        self.send, self.receive = self.socket.send, self.socket.recv


TRANSPORTS: dict[str, Any] = {
    "mpi": Mpi,
    "blocking": Fabric,
    "alloc": FabricAlloc,
    "asyncio": FabricAsyncio,
    "zmq": Zmq,
    "array-bytes": FabricArrayBytes,
    "array-object": FabricArrayObject,
    "zmq-curve": ZmqCurve,
    "zmq-asyncio": ZmqAsyncio,
}


def make_buffers(transport: Transport, size: int, window: int) -> list[Any]:
    buffers = [transport.buffer(size) for _ in range(window or 1)]
    for buffer in buffers:
        buffer[:] = b"\1" * size  # untouched memory would all be read from one page
    return buffers


def batches(transport: Transport, size: int, window: int) -> Iterator[tuple[int, float]]:
    """Messages and seconds, of batches that grow to `BATCH_TIME`."""
    buffers, rounds = make_buffers(transport, size, window), 1
    while True:
        transport.tell(ORDER.pack(size, window, rounds))
        transport.hear()
        began = time.perf_counter()
        transport.push(rounds, buffers) if window else transport.ping(rounds, buffers[0])
        spent = time.perf_counter() - began
        yield rounds * (window or 2), spent
        rounds = max(1, min(4 * rounds, round(rounds * BATCH_TIME / spent)))


def take(source: Iterator[tuple[int, float]], seconds: float) -> list[tuple[int, float]]:
    end, taken = time.monotonic() + seconds, [next(source)]
    while time.monotonic() < end:
        taken.append(next(source))
    return taken


def lead(transport: Transport) -> None:
    next(batches(transport, 8, 0))
    print("ready", flush=True)
    while line := sys.stdin.readline().strip():
        size, window, seconds = line.split()
        source = batches(transport, int(size), int(window))
        take(source, float(seconds) / 4)  # to warm up
        began = time.monotonic()
        taken = take(source, float(seconds))
        result = {
            "median": statistics.median(spent / count for count, spent in taken),
            "mean": sum(spent for _, spent in taken) / sum(count for count, _ in taken),
            "rate": sum(count for count, _ in taken) / (time.monotonic() - began),
        }
        print(json.dumps(result), flush=True)
    transport.tell(ORDER.pack(0, 0, 0))
    transport.hear()


def follow(transport: Transport) -> None:
    shape, buffers = None, []
    while True:
        size, window, rounds = ORDER.unpack(transport.hear())
        if shape != (size, window) and rounds:
            shape, buffers = (size, window), make_buffers(transport, size, window)
        transport.tell(b"")
        if not rounds:
            return
        transport.pull(rounds, buffers) if window else transport.pong(rounds, buffers[0])


if __name__ == "__main__":
    name, cores, *rest = sys.argv[1:]
    rank = int(rest.pop(0) if rest else os.environ["OMPI_COMM_WORLD_RANK"])
    os.sched_setaffinity(0, {int(cores.split(",")[rank])})
    (follow if rank else lead)(TRANSPORTS[name](rank, *rest))
