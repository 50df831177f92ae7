"""The launcher's connection to the agent on one host, which it starts directly or through ssh."""

import asyncio
import contextlib
import functools
import getpass
import ipaddress
import shlex
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from subprocess import PIPE

import msgspec

from fabric_core.release import VERSION
from fabricctl.launch import messages
from fabricctl.launch.hosts import Host

HERE = Host("localhost")
AGENT = ["-P", "-m", "fabricctl.launch.keeper"]
# These come after the user's own options, because ssh uses the first value that it is given.
SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]


def is_here(host: Host) -> bool:
    """Whether ssh would only lead back to this machine, as this user."""
    user, _, name = host.name.lower().rpartition("@")
    if host.port or (user and user != getpass.getuser().lower()):
        return False
    own = socket.gethostname().lower()
    short = own.partition(".")[0]
    if name in ("localhost", own, short):
        return True
    if name.partition(".")[0] in ("localhost", short):  # another rack may have a machine of this short name
        with contextlib.suppress(OSError, UnicodeError):
            name = str(socket.getaddrinfo(name, None)[0][4][0])
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or str(address) in _own_addresses()


@functools.cache
def _own_addresses() -> set[str]:
    import psutil

    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}


def agent_command(host: Host, ssh: list[str], python: str) -> list[str]:
    """The command that starts an agent.

    It holds nothing of the job. The job's command and variables go over stdin, where no shell interprets them
    and `ps` does not show them.
    """
    if host == HERE:
        return [sys.executable, *AGENT]
    port = ["-p", str(host.port)] if host.port else []
    return [*ssh, *SSH_OPTIONS, *port, "--", host.name, "exec " + shlex.join([python, *AGENT])]


@dataclass(eq=False)
class Site:
    """One host of a job, with its agent's process."""

    host: str
    command: list[str]
    prepare: messages.Prepare
    ranks: list[list[int]]  # for each of its nodes
    process: asyncio.subprocess.Process | None = None

    async def events(self) -> AsyncIterator[messages.Event]:
        """Start the agent, and pass on what it says until it has gone."""
        # In a session of its own, the agent gets the terminal's signals only as the launcher passes them on.
        self.process = await asyncio.create_subprocess_exec(
            *self.command, stdin=PIPE, stdout=PIPE, start_new_session=True, limit=1 << 20
        )
        assert self.process.stdout is not None
        self.tell(self.prepare)
        with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            await self.process.stdout.readuntil(messages.GREETING)
            try:
                async for event in messages.receive(self.process.stdout, messages.Event):
                    yield event
            except msgspec.DecodeError as error:
                raise ValueError(
                    f"its agent does not speak as nodefabric {VERSION} does ({error}). "
                    "Install that release there"
                ) from None

    def tell(self, order: messages.Order) -> None:
        if self.process and self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(messages.pack(order))

    async def dismiss(self, timeout: float) -> None:
        """Close the agent's stdin, and wait for it to clean up. After `timeout`, kill it."""
        if self.process is None or self.process.stdin is None or self.process.stdout is None:
            return
        self.process.stdin.close()
        try:
            async with asyncio.timeout(timeout):
                await self.process.stdout.read()
                await self.process.wait()
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
