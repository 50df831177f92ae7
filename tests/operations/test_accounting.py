"""Each job's traffic: in `fabricctl jobs`, in the daemon's log, and when the job has ended."""

import contextlib
import json
import math
import os
import re
import subprocess
import threading
import zlib
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

import nodefabric.sync
from fabric_core.jobs import MOST, JobsReport
from fabric_core.limits import MIB, RING_VERSION
from fabric_core.native.memory import zeroed
from fabric_core.ring.layout import SENT_BYTES
from fabricctl.main import main
from fabricd.accounting import Accounts, Ledger, Membership
from harness.ctl import FABRICCTL
from harness.daemons import PATIENCE, until
from harness.jobs import started
from harness.links import lent
from harness.namespaces import links_of
from nodefabric._daemon.control import Connection, request

slow = pytest.mark.slow
SIZES = [0, 8, 5000, 40_000, 70_000, 3 * MIB]


def jobs(node, *options):
    result = CliRunner().invoke(
        main, ["jobs", "--socket", node.socket, "--json", *options], catch_exceptions=False
    )
    return json.loads(result.stdout)["jobs"]


def traffic(job):
    return job["tx_bytes"], job["rx_bytes"], job["messages"]


def logged(node, name):
    """The fields of each line that says that the job has ended."""
    lines = until(lambda: re.findall(rf'job "{name}" ended: (.*)', node.log()))
    return [dict(field.split("=") for field in line.split()) for line in lines]


@pytest.fixture
def name(monkeypatch):
    """Of the job that this process's endpoints now belong to."""
    monkeypatch.setenv("FABRIC_JOB", f"job-{os.urandom(4).hex()}")
    return os.environ["FABRIC_JOB"]


@contextlib.contextmanager
def opened(*nodes):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(nodefabric.sync.open(socket=node.socket)) for node in nodes]


def exchange(one, other, size):
    """One message each way: into a posted receive, and into a blocking one."""
    posted = other.irecv(one.address)
    one.send(other.address, bytes(size), timeout=PATIENCE)
    posted.wait(PATIENCE)
    sent = other.isend(one.address, bytes(size))
    one.recv(other.address, timeout=PATIENCE)
    sent.wait(PATIENCE)


@slow
@pytest.mark.parametrize("route", ["daemon", "direct ring", "direct link"])
def test_every_route_counts_each_payload_once(shared_nodes, name, route):
    a, b = shared_nodes
    in_use = {
        "direct ring": lambda: a.status()["direct"]["rings"] == 2,
        "direct link": lambda: lent(a) and lent(b),
    }
    with opened(a, a if route == "direct ring" else b) as (one, other):
        empty = 0
        while route in in_use and not in_use[route]():
            exchange(one, other, 0)
            empty += 2
        sizes = SIZES * 3 if route in in_use else SIZES[:-1]  # more would bring a direct link
        for size in sizes:
            exchange(one, other, size)
        assert route in in_use or not lent(a)
        expected = 2 * sum(sizes), 2 * sum(sizes), 2 * len(sizes) + empty
        assert [traffic(job) for job in jobs(b, "--job", name)] == [expected]
        assert not jobs(b, "--finished", "--job", name)
    (job,) = until(lambda: jobs(b, "--finished", "--job", name))
    assert traffic(job) == expected and job["ended"] and not jobs(b, "--job", name)


@slow
def test_what_is_probed_cancelled_or_too_large_is_not_counted(shared_nodes, name):
    a, b = shared_nodes
    with opened(a, b) as (one, other):
        with pytest.raises(TimeoutError):
            one.send(other.address, bytes(MIB), 1, timeout=0.05)
        one.send(other.address, bytes(100), 2)
        other.probe(tag=2, timeout=PATIENCE)
        with pytest.raises(nodefabric.Truncated):
            other.recv_into(bytearray(10), tag=2)
    assert [traffic(job) for job in until(lambda: jobs(a, "--finished", "--job", name))] == [(100, 0, 1)]


@slow
def test_killed_ranks_leave_their_counts_and_one_line_on_each_node(shared_nodes, monkeypatch):
    a, b = shared_nodes
    program = "import signal, numpy, nodefabric.sync as s; ep = s.join(); ep.allreduce(numpy.ones(1 << 17)); "
    program += "[ep.barrier() for _ in range(100)]; print(flush=True); signal.pause()"
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    with started(shared_nodes, 2, "-c", program) as ranks:
        until(lambda: all(os.fstat(output.fileno()).st_size for _, output in ranks))
        (job,) = jobs(a, "--job", "41")
        assert 2 * MIB < job["tx_bytes"] == job["rx_bytes"] < 2.01 * MIB and job["messages"] > 200
        ranks[1][0].kill()
        (line,) = logged(b, job["job"])
        assert (line["scheduler_id"], line["uid"], line["ranks"]) == ("41", str(os.getuid()), "1")
        assert [traffic(each) for each in jobs(a, "--job", "41")] == [traffic(job)]
        assert not jobs(a, "--finished", "--job", "41")
    (ended,) = until(lambda: jobs(b, "--finished", "--job", "41"))
    assert traffic(ended) == traffic(job) and ended.keys() == job.keys()
    assert (ended["ranks"], ended["size"], ended["nodes"], ended["command"][1]) == (2, 2, ["a", "b"], "-c")
    assert int(logged(a, job["job"])[0]["tx_bytes"]) + int(line["tx_bytes"]) == job["tx_bytes"]
    table = CliRunner().invoke(main, ["jobs", "--socket", a.socket, "--finished", "--job", "41"]).stdout
    assert re.search(rf"{job['job']} +41 +\w+ +2 +a, b +20\d\d-.* 2\.0 MiB +2\.0 MiB", table), table


@slow
def test_a_watch_shows_the_rate_rise_and_fall(shared_nodes, name):
    a, b = shared_nodes
    watch = *FABRICCTL, "jobs", "--socket", a.socket, "--job", name, "--watch", "--json", "--interval", "0.1"
    with opened(a, b) as (one, other), subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher:
        rates = (job["tx_bytes_per_s"] for line in watcher.stdout for job in json.loads(line)["jobs"])
        enough = threading.Event()

        def stream():
            while not enough.wait(0.01):
                exchange(one, other, 5000)

        try:
            assert next(rates) == 0
            threading.Thread(target=stream).start()
            assert (
                5000 < next(filter(None, rates)) < 2_000_000 and jobs(b, "--job", name)[0]["rx_bytes_per_s"]
            )
            enough.set()
            assert 0 in rates
        finally:
            enough.set()
            watcher.terminate()


@slow
def test_a_restart_keeps_the_running_and_the_finished(two_nodes, monkeypatch):
    a, b = two_nodes
    for job in ("first", "second"):
        monkeypatch.setenv("FABRIC_JOB", job)
        with opened(a, b) as (one, other):
            exchange(one, other, 10)
            if job == "second":
                jobs(a, "--finished")  # which has the daemon take in the counts so far
                exchange(one, other, 100)
                request("restart", socket=a.socket, timeout=60)
                exchange(one, other, 1000)
    until(lambda: len(jobs(a, "--finished")) == 2)
    ended = [(job["job"], *traffic(job)) for job in jobs(a, "--finished")]
    assert ended == [("second", 2220, 2220, 6), ("first", 20, 20, 2)]
    assert len(logged(a, "second")) == len(logged(a, "first")) == 1


@slow
def test_a_link_failure_counts_for_the_jobs_that_rode_it_out(testbed, monkeypatch):
    a, b = testbed.start("a", "b", rails=2, peer_timeout=1)
    monkeypatch.setenv("FABRIC_JOB", "local")
    with opened(a, a) as neighbours:
        exchange(*neighbours, 8)
        monkeypatch.setenv("FABRIC_JOB", "across")
        with opened(a, b) as (one, other):
            exchange(one, other, 8)
            testbed.rails[1].down()
            until(lambda: links_of(a, state="down") and links_of(b, state="down"))
            exchange(one, other, 8)
        monkeypatch.setenv("FABRIC_JOB", "cut-off")
        with opened(a, b) as (one, other):
            exchange(one, other, 8)
            assert [job["link_failures"] for job in until(lambda: jobs(a, "--finished"))] == [1]
            testbed.rails[0].down()
            with pytest.raises(nodefabric.PeerLost):
                one.recv(other.address, timeout=PATIENCE)
    assert [logged(a, job)[0]["link_failures"] for job in ("across", "local", "cut-off")] == ["1", "0", "0"]


@slow
def test_odd_variables_stay_text_and_a_bad_job_is_refused(shared_nodes, monkeypatch):
    a, _ = shared_nodes
    monkeypatch.setenv("FABRIC_JOB", 'odd"\n\x1b[2J')
    monkeypatch.setitem(os.environb, b"SLURM_JOB_ID", b"7 uid=0\n\xff")
    with opened(a):
        pass
    assert logged(a, "odd----2J-[0-9a-f]{8}")[0]["scheduler_id"] == "none"
    for job in ({"name": "a\nb"}, {"size": -1}, {"command": ["x" * 300]}, 7):
        with contextlib.closing(Connection(a.socket, PATIENCE)) as connection:
            opening = {"op": "open", "name": None, "ring_version": RING_VERSION, "direct": False, "job": job}
            with pytest.raises(nodefabric.FabricError, match="a malformed `open` request"):
                connection.ask(opening)
    report = zlib.decompress(request("why", socket=a.socket, node="a", history=0)["report"])
    assert not msgspec.msgpack.decode(report, type=JobsReport).parts


def visit(ledger, life, job, pid=0, uid=7, sent=0):
    """An endpoint opens, sends so many bytes, and closes."""
    arena = SimpleNamespace(memory=zeroed(4096))
    mailbox = SimpleNamespace(life=life, uid=uid, pid=pid or life, name=f"e{life}", arena=arena)
    ledger.enter(mailbox, Membership(job))
    ledger.watch(mailbox)
    arena.memory.put(SENT_BYTES, sent)
    ledger.leave(mailbox)


async def test_the_last_thousand_jobs_are_remembered_and_each_user_sees_only_their_own():
    ledger = Ledger("a", 10)
    for life in range(1, 1003):
        visit(ledger, life, f"job{life}", uid=7 + life % 2)
    handed = msgspec.msgpack.decode(msgspec.msgpack.encode(ledger.final_accounts()), type=Accounts)
    for viewer, lives in ((0, range(3, 1003)), (7, range(4, 1003, 2)), (9, [])):
        for each in (ledger, Ledger("a", 10, handed)):
            assert [part.name for part in each.report(viewer, math.inf).parts] == [f"job{n}" for n in lives]


async def test_a_process_that_opens_again_at_once_goes_on_with_its_job_and_another_starts_a_new_one():
    ledger = Ledger("a", 10)
    for life, pid in enumerate((5, 5, 6), 1):
        visit(ledger, life, "ocean", pid, sent=10)
    assert [(part.ranks, part.traffic.tx_bytes) for part in ledger.final_accounts().finished] == [
        (1, 20),
        (1, 10),
    ]


async def test_no_count_that_a_client_writes_can_spoil_the_handover():
    ledger = Ledger("a", 10)
    for life, sent in enumerate((MOST, MOST, MOST, -MOST), 1):
        visit(ledger, life, "ocean", 5, sent=sent)
    handed = msgspec.msgpack.decode(msgspec.msgpack.encode(ledger.final_accounts()), type=Accounts)
    assert handed.users[7].tx_bytes == handed.finished[0].traffic.tx_bytes == MOST


@pytest.mark.parametrize(
    ("batch", "name", "ids"),
    [
        ({}, "", []),
        ({"PBS_JOBID": "12[3].head"}, "pbs-12_3_.head", ["12[3].head"]),
        (
            {
                "SLURM_JOB_ID": "41",
                "SLURM_STEP_ID": "2",
                "SLURM_ARRAY_JOB_ID": "40",
                "SLURM_ARRAY_TASK_ID": "3",
            },
            "slurm-41",
            ["41", "41.2", "40", "40_3"],
        ),
    ],
)
def test_a_program_that_no_launcher_started_is_of_its_batch_job(batch, name, ids):
    membership = Membership(batch=batch)
    assert (membership.name, membership.scheduler_ids()) == (name, ids)
