"""The launcher's hold on one host: an agent that it started, directly or through ssh."""

import asyncio
import contextlib
import shlex
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from subprocess import PIPE

from fabricctl.launch import messages

AGENT = ["-P", "-m", "fabricctl.launch.keeper"]
# After the user's own options, so that theirs win.
SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]


def is_here(host: str) -> bool:
    name = socket.gethostname().lower()
    return host in ("localhost", name, name.partition(".")[0])


def agent_command(host: str, ssh: list[str], python: str) -> list[str]:
    """The job's command and variables go over stdin, where no shell reads them and `ps` cannot see."""
    if is_here(host):
        return [sys.executable, *AGENT]
    return [*ssh, *SSH_OPTIONS, "--", host, "exec " + shlex.join([python, *AGENT])]


@dataclass(eq=False)
class Site:
    host: str
    command: list[str]
    prepare: messages.Prepare
    ranks: list[list[int]]  # for each of its nodes
    process: asyncio.subprocess.Process | None = None

    async def events(self) -> AsyncIterator[messages.Event]:
        """Start the agent, and pass on what it says until it has gone."""
        # In a session of its own, it gets the terminal's signals only through us.
        self.process = await asyncio.create_subprocess_exec(
            *self.command, stdin=PIPE, stdout=PIPE, start_new_session=True, limit=1 << 20
        )
        assert self.process.stdout is not None
        self.tell(self.prepare)
        with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            await self.process.stdout.readuntil(messages.GREETING)
            async for event in messages.receive(self.process.stdout, messages.Event):
                yield event

    def tell(self, order: messages.Order) -> None:
        if self.process and self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(messages.pack(order))

    async def dismiss(self, timeout: float) -> None:
        """Have the agent clean up, and wait until it has."""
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
