"""`bench`: has a node start the end that answers `fabricctl bench`."""

from __future__ import annotations

import subprocess
import sys
from typing import TYPE_CHECKING, Annotated, Final

import msgspec

from fabric_core.control import Body
from fabric_core.wire.handshake import Name
from fabricd.commands.inquiry import Inquiry, wait_until_joined
from fabricd.errors import Refusal
from fabricd.server import Caller

if TYPE_CHECKING:
    from fabricd.daemon import Daemon

MAX_ECHOES: Final = 4
PATIENCE: Final = 5.0


class _Request(msgspec.Struct):
    node: Name
    name: Name  # of the caller's endpoint
    echo: Name  # of the endpoint to start


class _Order(msgspec.Struct):
    uid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    name: Name
    echo: Name


class _Bench:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._inquiry = Inquiry(daemon, "bench", (_Order, str), self._start_echo)

    async def bench(self, caller: Caller, request: Body) -> Body:
        asked = msgspec.convert(request, _Request)
        await wait_until_joined(self._daemon, asked.node, PATIENCE)
        refusal = await self._inquiry.ask(asked.node, _Order(caller.uid, asked.name, asked.echo), PATIENCE)
        if refusal != "":
            raise Refusal(f'node "{asked.node}" {refusal or "does not answer"}')
        return {}

    def _start_echo(self, peer: str, order: _Order) -> str:
        """Returns why not, or else nothing."""
        server = self._daemon.server
        if len(server.deputies) >= MAX_ECHOES:
            return f"is answering {MAX_ECHOES} benchmarks already. Try again when one has ended"
        command = [
            sys.executable,
            "-P",
            "-m",
            "fabricctl.speed",
            self._daemon.socket_file.path,
            order.echo,
            f"{peer}/{order.name}",
        ]
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            server.deputise(process.pid, order.uid, process.wait)
        except OSError as error:
            return f"cannot start its end of the benchmark: {error.strerror}"
        return ""


def install(daemon: Daemon) -> None:
    daemon.server.command("bench", _Bench(daemon).bench)
