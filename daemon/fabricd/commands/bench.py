"""`bench`: has a node start the process that echoes the messages of `fabricctl bench`."""

import subprocess
import sys
from typing import Annotated, Final

import msgspec

from fabric_core.control import Body
from fabric_core.wire.handshake import Name
from fabricd.commands.rpc import Rpc, wait_until_joined
from fabricd.errors import Refusal
from fabricd.notes import Notes
from fabricd.server import Caller, Server

MAX_ECHOES: Final = 4
TIMEOUT: Final = 5.0


class _Request(msgspec.Struct):
    node: Name
    name: Name  # of the caller's endpoint
    echo: Name  # of the endpoint to start


class _Order(msgspec.Struct):
    uid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    name: Name
    echo: Name


class Bench:
    def __init__(self, server: Server, notes: Notes) -> None:
        self._server = server
        self._node = notes.node
        self._rpc = Rpc(notes, "bench", (_Order, str), self._start_echo)

    async def bench(self, caller: Caller, request: Body) -> Body:
        asked = msgspec.convert(request, _Request)
        await wait_until_joined(self._node, asked.node, TIMEOUT)
        refusal = await self._rpc.ask(asked.node, _Order(caller.uid, asked.name, asked.echo), TIMEOUT)
        if refusal != "":
            raise Refusal(f'node "{asked.node}" {refusal or "does not answer"}')
        return {}

    def _start_echo(self, peer: str, order: _Order) -> str:
        """Start the echo process. Returns "", or the reason why it cannot be started."""
        if len(self._server.children) >= MAX_ECHOES:
            return f"is answering {MAX_ECHOES} benchmarks already. Try again when one has ended"
        path = self._server.socket_file.path
        command = [sys.executable, "-P", "-m", "fabricctl.speed", path, order.echo, f"{peer}/{order.name}"]
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            self._server.run_as(process.pid, order.uid, process.wait)
        except OSError as error:
            return f"cannot start its end of the benchmark: {error.strerror}"
        return ""
