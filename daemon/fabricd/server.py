"""The control socket: accepts callers, and runs the commands that they ask for."""

import asyncio
import contextlib
import logging
import os
import select
import socket
import struct
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Final

from fabric_core.control import Body, Unpacker, pack
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_CALLERS_PER_USER, MAX_CONTROL_REQUEST
from fabricd.errors import Refusal
from fabricd.lingering import without_lingering
from fabricd.listener import SocketFile
from fabricd.quota import DescriptorQuota, is_privileged
from fabricd.sandbox import remedy

log = logging.getLogger(__name__)

SO_NETNS_COOKIE: Final = 71
ACCEPT_PAUSE: Final = 0.1  # seconds, when the daemon is out of descriptors
LIVENESS_CHECK: Final = 2.0  # seconds between checks that the processes with endpoints still run

Handler = Callable[["Caller", Body], Awaitable[Body | None]]


class Caller:
    """One connection. Its requests are served one at a time.

    Every byte is in the socket or in a field here, never only in a task, so a restart may come at any moment.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid: int
        self.uid: int
        self.pid, self.uid, _ = struct.unpack("3I", credentials)
        self.unpacker = Unpacker(MAX_CONTROL_REQUEST)
        self.serving: Body | None = None  # the request that has no reply yet
        self.unsent = b""  # what is left of the last reply
        self.on_hangup: Callable[[], None] | None = None

    def tell(self, body: Body, fds: list[int] | None = None) -> None:
        """Send a short message now. If the socket has no room for it, hang up."""
        data = pack(body)
        if self.unsent:
            self.hang_up()
        try:
            sent = socket.send_fds(self.socket, [data], fds) if fds else self.socket.send(data)
        except OSError:
            sent = 0
        if sent < len(data):
            self.hang_up()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def receive(self) -> bytes:
        with without_lingering():
            return self.socket.recv(1 << 16)

    def close(self) -> None:
        with without_lingering():
            self.socket.close()

    def could_dial(self) -> bool:
        """Whether the caller shares the daemon's network namespace, or is privileged.

        Only such a caller may be lent a TCP socket. A socket can be connected again to another address, which
        would give any other caller access to the daemon's network.
        """
        if is_privileged(self.uid):
            return True
        try:
            with socket.socket(socket.AF_UNIX) as own:
                ours, theirs = (
                    each.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8) for each in (own, self.socket)
                )
            return ours == theirs
        except OSError:  # before Linux 5.14
            return False

    def has_hung_up(self) -> bool:
        watched = select.poll()
        watched.register(self.socket, select.POLLRDHUP)
        return bool(watched.poll(0))


async def _ready(sock: socket.socket, writing: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
    event = asyncio.Event()
    add(sock.fileno(), event.set)
    try:
        await event.wait()
    finally:
        remove(sock.fileno())


def _has_exited(pid: int) -> bool:
    """Whether a process has exited. False if that is unknown, as for pid 0 from another PID namespace."""
    try:
        process = os.pidfd_open(pid)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    watched = select.poll()
    watched.register(process, select.POLLIN)
    exited = bool(watched.poll(0))  # a zombie
    os.close(process)
    return exited


class Server:
    def __init__(self, socket_file: SocketFile) -> None:
        self.socket_file = socket_file
        self.callers: dict[Caller, asyncio.Task[None]] = {}
        self.children: dict[int, int] = {}  # for the pid of each child, the uid that it acts for
        self._commands: dict[str, tuple[Handler, bool]] = {}
        self.descriptors = DescriptorQuota()
        self._per_user: Counter[int] = Counter()
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)  # by uid
        self._tasks: list[asyncio.Task[None]] = []

    def command(self, op: str, handler: Handler, privileged: bool = False) -> None:
        """Register a command. Its handler returns the reply, or None if it has replied itself.

        A handler may raise `Refusal`. If a restart interrupts it at an `await`, the new daemon runs it again
        from its start.
        """
        self._commands[op] = handler, privileged

    def run_as(self, pid: int, uid: int, wait: Callable[[], object]) -> None:
        """Let a child of ours connect as `uid` until it exits. `wait` then reaps it. Raises `OSError`."""
        loop = asyncio.get_running_loop()
        exited = os.pidfd_open(pid)

        def reap() -> None:
            loop.remove_reader(exited)
            os.close(exited)
            del self.children[pid]  # before `wait` lets the pid be reused
            wait()

        self.children[pid] = uid
        loop.add_reader(exited, reap)

    def start(self) -> None:
        accepting = self._accept(self.socket_file.listen())
        self._tasks = [asyncio.create_task(accepting), asyncio.create_task(self._hang_up_on_exited())]

    async def stop(self) -> None:
        tasks = [*self.callers.values(), *self._tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _accept(self, listener: socket.socket) -> None:
        failing = False
        while True:
            try:
                sock, _ = listener.accept()
            except BlockingIOError:
                await _ready(listener)
            except OSError as error:
                if not failing:
                    log.warning("cannot accept a client: %s. %s", error.strerror, remedy(error))
                failing = True
                await asyncio.sleep(ACCEPT_PAUSE)
            else:
                failing = False
                self._admit(Caller(sock))
                await asyncio.sleep(0)

    async def _hang_up_on_exited(self) -> None:
        """Close the connections of processes that have exited.

        A child made by `_Fork` or `clone` runs no fork handler, so it keeps its parent's connection open.
        """
        while True:
            await asyncio.sleep(LIVENESS_CHECK)
            for caller in list(self.callers):
                if caller.on_hangup is not None and _has_exited(caller.pid):
                    caller.hang_up()
                await asyncio.sleep(0)

    def _admit(self, caller: Caller) -> None:
        caller.uid = self.children.get(caller.pid, caller.uid)
        try:
            if self._per_user[caller.uid] >= MAX_CALLERS_PER_USER:
                message = f"this user has {MAX_CALLERS_PER_USER} connections to the daemon"
                raise Refusal(message, "LimitExceeded")
            self.descriptors.check(caller.uid, 1)
        except Refusal as refusal:
            caller.tell({"error": refusal.kind, "message": str(refusal)})
            caller.close()
        else:
            self.adopt(caller)

    def adopt(self, caller: Caller) -> None:
        self._per_user[caller.uid] += 1
        self.descriptors.held[caller.uid] += 1
        self.callers[caller] = asyncio.create_task(self._serve(caller))

    async def _serve(self, caller: Caller) -> None:
        try:
            while await self._step(caller):
                pass
        except ProtocolError as error:
            caller.tell({"error": "FabricError", "message": f"not a request: {error}"})
        except OSError:
            pass  # the caller has gone
        finally:
            del self.callers[caller]
            self._per_user[caller.uid] -= 1
            self.descriptors.held[caller.uid] -= 1
            if caller.on_hangup is not None:
                caller.on_hangup()
            caller.close()

    async def _step(self, caller: Caller) -> bool:
        """Write, serve or read. False once the caller has hung up."""
        if caller.unsent:
            try:
                caller.unsent = caller.unsent[caller.socket.send(caller.unsent) :]
            except BlockingIOError:
                await _ready(caller.socket, writing=True)
            return True
        # Each user gets one step in a turn of the loop, however many connections that user keeps busy.
        async with self._turns[caller.uid]:
            await asyncio.sleep(0)
        if caller.serving is None:
            caller.serving = caller.unpacker.next()
        if caller.serving is not None:
            reply = await self._run(caller, caller.serving)
            caller.serving, caller.unsent = None, b"" if reply is None else pack(reply)
            return True
        await _ready(caller.socket)
        data = caller.receive()
        caller.unpacker.feed(data)
        return bool(data)

    async def _run(self, caller: Caller, request: Body) -> Body | None:
        op = request.get("op")
        try:
            if not isinstance(op, str) or op not in self._commands:
                raise Refusal(f"this daemon has no command {op!r:.60}; it may be older than its client")
            handler, privileged = self._commands[op]
            if privileged and not is_privileged(caller.uid):
                raise Refusal(f"only root or the daemon's own user may use `{op}`")
            answer = await handler(caller, request)
        except Refusal as refusal:
            return {"error": refusal.kind, "message": str(refusal)}
        except (KeyError, TypeError, ValueError) as error:
            return {"error": "FabricError", "message": f"a malformed `{op}` request: {error!s:.300}"}
        return None if answer is None else {"ok": answer}
