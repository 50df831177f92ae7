"""UCX issue 6525: an event reached an interface that was still starting, and an assertion ended the job.

Here a daemon builds its state, then receives from peers, then answers clients; and every event is legal
in every state.
"""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import nodefabric
import nodefabric.sync
from harness.daemons import PATIENCE, until

pytestmark = pytest.mark.slow

LIVES = 200
# Forking after the imports makes a life cost milliseconds, all of them spent in the daemon's own start.
FORKER = """
import os, signal, sys
import fabricd.main, fabricd.rails.tcp
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
while sys.stdin.readline():
    if not (pid := os.fork()):
        fabricd.main.main()
        os._exit(0)
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@contextlib.contextmanager
def lives_of(daemon):
    """Gives a function that starts the daemon, calls `meanwhile`, signals it and returns its status."""
    command = [sys.executable, "-c", FORKER, "--config", daemon.config]
    with (
        daemon.config.with_suffix(".log").open("a") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
        ) as forker,
    ):

        def live(meanwhile, ending):
            forker.stdin.write(b"\n")
            pid = int(forker.stdout.readline())
            try:
                meanwhile()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, ending)
            return int(forker.stdout.readline())

        yield live


@contextlib.contextmanager
def hammering(*routes):
    """Clients that open, send and close without end. Only the SDK's own errors may stop a round."""
    done = threading.Event()
    surprises = []

    def hammer(socket, address):
        while not done.wait(0.01):
            try:
                with nodefabric.sync.open(socket=socket, connect_timeout=0.05) as endpoint:
                    endpoint.send(address, b"hello")
                    endpoint.flush()
            except nodefabric.FabricError:
                pass
            except Exception as error:
                surprises.append(error)

    threads = [threading.Thread(target=hammer, args=route, daemon=True) for route in routes]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join(PATIENCE)
    assert not surprises and not any(thread.is_alive() for thread in threads)


def test_peers_and_clients_hammer_a_daemon_through_hundreds_of_starts_and_stops(cluster):
    a, b, c = cluster.make("a", "b", "c", rails=2, links=2)
    b.start()
    c.start()
    chance = random.Random(6525)

    def serve_a_message():
        def attempt():
            with contextlib.suppress(nodefabric.DaemonUnavailable):
                return nodefabric.sync.open(socket=a.socket)

        with until(attempt) as endpoint:
            endpoint.send(witness.address, b"alive")
            assert witness.recv(tag=0, timeout=PATIENCE).source == endpoint.address

    with (
        nodefabric.sync.open(socket=b.socket) as witness,
        nodefabric.sync.open("sink", socket=c.socket),
        hammering((a.socket, "c/sink"), (b.socket, "a/absent"), (c.socket, "a/absent")),
        lives_of(a) as live,
    ):
        for life in range(LIVES):
            meanwhile = serve_a_message if life % 4 == 3 else lambda: time.sleep(chance.uniform(0, 0.05))
            ending = signal.SIGKILL if life % 5 == 0 else signal.SIGTERM
            assert live(meanwhile, ending) == (-ending if ending == signal.SIGKILL else 0), a.log()
    assert "Traceback" not in a.log()


async def test_96_clients_open_at_once_on_a_daemon_that_is_still_starting(cluster):
    a, b = cluster.make("a", "b", rails=2)
    b.start()

    async def rank(number):
        while True:
            try:
                endpoint = await nodefabric.open(f"rank{number}", socket=a.socket)
                break
            except nodefabric.DaemonUnavailable:
                await asyncio.sleep(0.02)
        async with endpoint:
            await endpoint.send("b/root", b"", tag=number)
            assert (await endpoint.recv(source="b/root")).tag == number

    async with (
        asyncio.timeout(PATIENCE),
        nodefabric.open("root", socket=b.socket) as root,
        asyncio.TaskGroup() as group,
    ):
        a.start(wait=False)
        for number in range(96):
            group.create_task(rank(number))
        for message in [await root.recv() for _ in range(96)]:
            await root.send(message.source, b"", tag=message.tag)
