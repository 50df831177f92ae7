"""Latency of 8-byte messages while another client fills four TCP rails of 500 Mbit/s."""

import multiprocessing
import statistics
import time
from concurrent.futures import Executor, ProcessPoolExecutor

import nodefabric.sync
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.streams import CheckedStream

RAILS = 4
SPEED = 500
SECONDS = 4.0


def echo(socket: str, name: str) -> None:
    with nodefabric.sync.open(name, socket=socket) as endpoint:
        while (message := endpoint.recv()).size:
            endpoint.send(message.source, message.data)


def ping(socket: str, address: str) -> list[float]:
    """One-way times in milliseconds: half of each round trip."""
    times = []
    with nodefabric.sync.open(socket=socket) as endpoint:
        end = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            endpoint.send(address, bytes(8))
            endpoint.recv()
            times.append((time.perf_counter() - start) * 500)
            time.sleep(0.001)  # else the quick moments would supply most of the samples
        endpoint.send(address, b"")
    return times[1:]


def percentiles(pool: Executor, here: str, there: str, name: str) -> list[float]:
    echoing = pool.submit(echo, there, name)
    times = pool.submit(ping, here, f"b/{name}").result()
    echoing.result()
    return statistics.quantiles(times, n=100)


def run(report: Report) -> None:
    with testbed() as bed, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED, encryption="off")
        alone = percentiles(pool, str(a.socket), str(b.socket), "alone")
        with CheckedStream(a, b, sizes=[1 << 20]) as stream:
            stream.advance()
            start = time.monotonic()
            beside = percentiles(pool, str(a.socket), str(b.socket), "beside")
            rate = stream.rate(start, time.monotonic()) / MBIT
    report.figure("median latency beside bulk", beside[49], "ms", peer=("with no bulk", alone[49]))
    report.figure("99th percentile with no bulk", alone[98], "ms")
    report.figure("99th percentile beside bulk", beside[98], "ms", at_most=5)
    report.figure("the bulk meanwhile", rate, "Mbit/s", peer=("the rails' sum", RAILS * SPEED))
