"""Puts a test on the path between two of its own daemons, on loopback."""

import asyncio
import contextlib
import threading

from fabric_core.crypto.constants import WORD
from fabric_core.datagram.constants import HELLO
from fabric_core.wire.handshake import MAGIC, PREFIX
from harness.daemons import PATIENCE, until

HELLO_OF_A_LINK = b"\xa5index\x00"  # an introduction has another index


class Relays:
    """Daemons `a` and `b` know each other only by the addresses of these relays, as behind a NAT.

    `seen` has all that has passed. `meddle(unit)` returns what to pass on in place of a record or a sealed
    datagram, and what to send back.
    """

    def __init__(self, cluster, kind, encryption):
        self.seen = []
        self.meddle = lambda unit: ([unit], [])
        self._sealed = encryption != "off"
        self._open = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._closers = []
        self._serve = self._serve_tcp if kind == "tcp" else self._serve_udp
        self._cluster = cluster
        self.a, self.b = cluster.make("a", "b", kind=kind, encryption=encryption, peer_timeout=PATIENCE)

    def __enter__(self):
        self._thread.start()
        try:
            self._join()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _join(self):
        a, b = self.a, self.b
        for number, other in enumerate((b, a)):
            real, front = self._cluster.address(number), self._cluster.address(number, 5)
            asyncio.run_coroutine_threadsafe(self._serve(front, real), self._loop).result()
            other.configure(other.config_text.replace("{}:{}".format(*real), "{}:{}".format(*front)))
        a.start(wait=False)
        b.start()
        a.wait_ready()
        # A node that was dialled before its own introduction would learn the other's real address.
        until(lambda: a.peer("b")["links"] and b.peer("a")["links"])
        self._open = True
        until(lambda: a.peer("b")["state"] == b.peer("a")["state"] == "up")

    async def _stop(self):
        for close in self._closers:
            close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*tasks, return_exceptions=True)

    def _pass(self, unit, is_handshake, onwards, back):
        self.seen.append(unit)
        if is_handshake and not self._open and HELLO_OF_A_LINK in unit:
            raise ConnectionError
        ahead, behind = ([unit], []) if is_handshake or not self._sealed else self.meddle(unit)
        for send, units in ((onwards, ahead), (back, behind)):
            for each in units:
                send(each)

    async def _serve_tcp(self, front, real):
        async def carry(reader, onwards, back):
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while not onwards.is_closing():
                    unit = await reader.readexactly(WORD)
                    if is_handshake := unit.startswith(MAGIC):
                        unit += await reader.readexactly(PREFIX.size - WORD)
                        unit += await reader.readexactly(PREFIX.unpack(unit)[3])
                    elif self._sealed:
                        unit += await reader.readexactly(int.from_bytes(unit, "little"))
                    else:
                        unit += await reader.read(1 << 20)
                    self._pass(unit, is_handshake, onwards.write, back.write)
            onwards.close()
            back.close()

        async def accept(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(*real)
                self._closers += [writer.transport.abort, far_writer.transport.abort]
                await asyncio.gather(carry(reader, far_writer, writer), carry(far_reader, writer, far_writer))

        self._closers.append((await asyncio.start_server(accept, *front)).close)

    async def _serve_udp(self, front, real):
        relays, caller = self, None

        class Relay(asyncio.DatagramProtocol):
            def datagram_received(self, data, source):
                nonlocal caller
                caller = caller if source == real else source
                target = caller if source == real else real
                with contextlib.suppress(ConnectionError):
                    relays._pass(
                        data,
                        data[2] >= HELLO,
                        lambda unit: transport.sendto(unit, target),
                        lambda unit: transport.sendto(unit, source),
                    )

        transport, _ = await self._loop.create_datagram_endpoint(Relay, local_addr=front)
        self._closers.append(transport.abort)
