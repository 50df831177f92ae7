"""Runs a job's ranks on one host, for a launcher at the other end of its stdin and stdout.

However the launcher ends, the agent's stdin closes. It then kills all that it started and removes its files.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine
from typing import IO, Any

import nodefabric
from fabricctl import provider
from fabricctl.common import NO_DAEMON, PROBLEM, plain
from fabricctl.launch import environment, messages
from fabricctl.launch.children import Child, Children, allow_many_files, list_cores, start_failure
from fabricctl.launch.job_daemons import JobDaemons
from fabricctl.launch.joins import RankSocket
from fabricctl.launch.pmi import State
from fabricctl.launch.pmi_sockets import PmiSockets
from nodefabric._daemon.control import find_socket, request
from nodefabric._daemon.private import DaemonFailed, PrivateDaemon
from nodefabric._job import launcher

# Seconds for an aborting rank to exit with its code, after which a wrapper is assumed to hide it.
ABORT_TIME = 0.5


class Agent:
    """Carries out the launcher's orders on this host, and sends back events."""

    def __init__(self, events: asyncio.StreamWriter) -> None:
        self._events = events
        self._children = Children()
        self._private: JobDaemons | None = None
        self._pmi: PmiSockets | None = None
        self._job = ""
        self._aborts: dict[int, int] = {}
        self._sockets: list[str] = []
        self._ranks: list[Child] = []
        self._input: asyncio.Queue[bytes] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, orders: AsyncIterator[messages.Order]) -> None:
        async for order in orders:
            match order:
                case messages.Prepare():
                    self._spawn(self._prepare(order))
                case messages.Start():
                    self._spawn(self._start(order))
                case messages.Release() if self._pmi:
                    self._pmi.server.release(order)
                case messages.Inspect():
                    self._spawn(self._inspect())
                case messages.Explain():
                    self._spawn(self._explain())
                case messages.Input(data):
                    self._input.put_nowait(data)
                case messages.Signal(number):
                    for rank in self._ranks:
                        rank.signal(number)

    async def clean_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        for rank in self._ranks:
            rank.signal(signal.SIGKILL)
        if self._private is not None:
            await self._private.stop()
        await self._children.kill_all()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        """Report a task's exception to the launcher, which then ends the job."""
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            absent = isinstance(error, nodefabric.DaemonUnavailable)
            expected = isinstance(error, OSError | DaemonFailed | nodefabric.FabricError)
            text = str(error) if expected else repr(error)
            self._tell(messages.Failed(plain(text), NO_DAEMON if absent else PROBLEM))

    def _tell(self, event: messages.Event) -> None:
        if not self._events.is_closing():
            self._events.write(messages.pack(event))

    async def _prepare(self, order: messages.Prepare) -> None:
        environment.set_for_host(order)
        try:
            os.chdir(order.folder)
        except OSError as error:
            text = f"{error.strerror}: {os.fsdecode(order.folder)}; starting in {os.getcwd()}"
            self._tell(messages.Notice(plain(text)))
        if order.private is None:
            self._sockets = [os.path.abspath(find_socket())]
        else:
            self._private = JobDaemons(order.private, self._children)
            await self._private.start()
            self._sockets = [daemon.socket for daemon in self._private.daemons]
            for daemon, child in self._private.processes.items():
                self._spawn(self._watch_daemon(daemon, child))
        statuses = [request("status", socket=socket) for socket in self._sockets]
        master = environment.offer_master(statuses[0])
        self._tell(messages.Ready([status["node"] for status in statuses], master))

    async def _watch_daemon(self, daemon: PrivateDaemon, child: Child) -> None:
        status = await asyncio.shield(child.exited)
        self._tell(
            messages.Notice(f"the private daemon {daemon.node} ended ({status}): {daemon.last_log_line()}")
        )

    async def _inspect(self) -> None:
        self._tell(messages.Inspected([request("status", socket=socket) for socket in self._sockets]))

    async def _explain(self) -> None:
        """Run `fabricctl why` on the job, and send the launcher its output."""
        fabricctl = [sys.executable, "-P", "-m", "fabricctl"]
        why = [*fabricctl, "why", "--socket", self._sockets[0], "--job", self._job]
        with tempfile.TemporaryFile() as output:
            asking = self._children.start(why, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            await asyncio.shield(asking.exited)
            output.seek(0)
            self._tell(messages.Explained(output.read()))

    async def _start(self, order: messages.Start) -> None:
        for command in order.commands:
            if trouble := provider.trouble_with_command([os.fsdecode(command[0])]):
                self._tell(messages.Failed(plain(trouble), PROBLEM))
                return
        self._job = order.job
        pmi = self._pmi = PmiSockets(order, self._tell)
        rank_socket = RankSocket(order.job, self._handle_rank_event)
        cores = list_cores() if order.bind else []
        if 0 < len(cores) < (count := sum(map(len, order.ranks))):
            self._tell(messages.Notice(f"{count} ranks are bound to {len(cores)} cores, so some share one"))
        for node, ranks in enumerate(order.ranks):
            for local_rank, rank in enumerate(ranks):
                command = order.commands[order.program_of(rank)]
                env = environment.for_rank(order, node, local_rank) | {"FABRIC_SOCKET": self._sockets[node]}
                env[launcher.VARIABLE] = rank_socket.name
                try:
                    with pmi.open(rank) as its_end:
                        child = self._children.start(
                            command,
                            cores[len(self._ranks) % len(cores)] if cores else None,
                            env=env | {"PMI_FD": str(its_end.fileno())},
                            pass_fds=[its_end.fileno()],
                            stdin=subprocess.DEVNULL if rank else subprocess.PIPE,
                            stdout=subprocess.PIPE,
                            stderr=subprocess.PIPE,
                        )
                except OSError as error:
                    text, status = start_failure(command[0], error)
                    self._tell(messages.Failed(plain(text), status))
                    return
                self._ranks.append(child)
                self._spawn(self._watch_rank(rank, child, pmi, rank_socket))

    def _handle_rank_event(self, rank: int, event: str, number: int) -> None:
        if event == "aborted":
            self._aborts[rank] = number
            asyncio.get_running_loop().call_later(ABORT_TIME, self._tell, messages.Aborted(rank, number))
        else:
            self._tell(messages.Joining(rank, event))

    async def _watch_rank(self, rank: int, child: Child, pmi: PmiSockets, rank_socket: RankSocket) -> None:
        """Relay a rank's output, and then its exit once all that it wrote has been sent."""
        process = child.process
        assert process.stdout and process.stderr
        if process.stdin:
            self._spawn(self._feed(process.stdin))
        caught_up = [asyncio.Event(), asyncio.Event()]
        self._spawn(self._relay(rank, 1, process.stdout, child, caught_up[0]))
        self._spawn(self._relay(rank, 2, process.stderr, child, caught_up[1]))
        status = await asyncio.shield(child.exited)
        for event in caught_up:
            await event.wait()
        pmi.read(rank)  # the rank may have aborted just before it exited
        rank_socket.read()
        if self._aborts.get(rank, status) != status:
            self._tell(messages.Aborted(rank, self._aborts[rank]))
        state = pmi.server.states[rank]
        self._tell(messages.Exited(rank, status, state is State.RUNNING, state is State.UNUSED))

    async def _relay(
        self, rank: int, stream: int, pipe: IO[bytes], child: Child, caught_up: asyncio.Event
    ) -> None:
        """Send the launcher what a rank writes to `pipe`.

        `caught_up` is set once everything that the rank wrote before it exited has been sent. The end of the
        pipe would not do for that, since a process that the rank left running may hold the pipe open.
        """
        loop, fd, wakeup = asyncio.get_running_loop(), pipe.fileno(), asyncio.Event()
        os.set_blocking(fd, False)
        child.exited.add_done_callback(lambda _: wakeup.set())
        while True:
            exited = child.exited.done()
            try:
                # A read as large as the pipe empties it.
                if not (data := os.read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))):
                    break
                self._tell(messages.Output(rank, stream, data))
            except BlockingIOError:
                pass
            if exited:
                caught_up.set()
            await self._events.drain()
            wakeup.clear()
            loop.add_reader(fd, wakeup.set)
            if child.exited.done() == exited:
                await wakeup.wait()
            loop.remove_reader(fd)
        caught_up.set()
        pipe.close()

    async def _feed(self, pipe: IO[bytes]) -> None:
        """Ask for rank 0's input one chunk at a time, so that unread input never delays a later order."""
        with contextlib.closing(await _writer(pipe)) as writer, contextlib.suppress(ConnectionError):
            while not writer.is_closing():
                self._tell(messages.WantInput())
                if not (data := await self._input.get()):
                    break
                writer.write(data)
                await writer.drain()


async def _writer(pipe: IO[bytes]) -> asyncio.StreamWriter:
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), pipe
    )
    return asyncio.StreamWriter(transport, protocol, None, loop)


async def main() -> None:
    allow_many_files()
    loop, orders = asyncio.get_running_loop(), asyncio.StreamReader()
    transport, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin.buffer
    )
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, transport.close)
    # Slurm sends these to every process of a job, but they are meant for the ranks.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, lambda: None)
    events = await _writer(sys.stdout.buffer)
    events.write(messages.GREETING)
    agent = Agent(events)
    try:
        await agent.serve(messages.receive(orders, messages.Order))
    finally:
        await agent.clean_up()
