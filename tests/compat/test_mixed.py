"""Clients, daemons and commands of the release work with today's, in every mix."""

import json
import re
import signal
from pathlib import Path

import pytest

from harness.ctl import fabricctl
from harness.daemons import until
from harness.releases import NEW, OLD, release_of

EXCHANGES = re.findall(
    r"class (\w+)\(Exchange\)", (Path(__file__).parent / "programs/exchanges.py").read_text()
)
# The daemons, and the kind of rail. An old client is on the first, and a new one on the last.
MIXES = {
    "one new daemon": ([NEW], "tcp"),
    "two new daemons": ([NEW, NEW], "tcp"),
    "one old daemon": ([OLD], "tcp"),
    "two old daemons": ([OLD, OLD], "tcp"),
    "old and new daemons on tcp": ([OLD, NEW], "tcp"),
    "old and new daemons on udp": ([OLD, NEW], "udp"),
    "new and old daemons on tcp": ([NEW, OLD], "tcp"),
    "new and old daemons on udp": ([NEW, OLD], "udp"),
}

pytestmark = pytest.mark.slow


def start(cluster, releases, kind):
    daemons = cluster.make(*"ab"[: len(releases)], kind=kind, rails=2)
    for daemon, release in zip(daemons, releases, strict=True):
        daemon.env = release.env
    assert [release_of(daemon.pid) for daemon in cluster.join(daemons)] == releases
    return daemons


def ask(release, daemon, *arguments, status=0):
    done = fabricctl(*arguments, "--socket", daemon.socket, env=release.env)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    return json.loads(done.stdout) if "--json" in arguments else " ".join(done.stdout.split())


def keys(value, path=""):
    """The path of every key in some JSON."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if isinstance(value, dict):
        return {key for name in value for key in {f"{path}.{name}", *keys(value[name], f"{path}.{name}")}}
    return set()


def hang(client, daemons):
    """An old client and a new one, each waiting for the other with the wrong tag. Returns their addresses."""
    old, new = f"{daemons[0].name}/old", f"{daemons[-1].name}/new"
    both = client(OLD, daemons[0], "hang", "old", new), client(NEW, daemons[-1], "hang", "new", old)
    assert [each.stdout.readline() for each in both] == ["waiting\n"] * 2
    assert [release_of(each.pid) for each in both] == [OLD, NEW]
    until(lambda: daemons[0].endpoint("old")["posted"] and daemons[-1].endpoint("new")["posted"])
    return old, new


@pytest.mark.parametrize("direction", ["old to new", "new to old"])
@pytest.mark.parametrize("mix", MIXES)
def test_an_old_client_and_a_new_one_keep_every_promise(cluster, client, mix, direction):
    daemons = start(cluster, *MIXES[mix])
    sides = [(OLD, daemons[0]), (NEW, daemons[-1])]
    sending, receiving = sides if direction == "old to new" else reversed(sides)
    sender = client(*sending, "exchanges", "sender", receiving[1].name)
    receiver = client(*receiving, "exchanges", "receiver", sending[1].name)
    assert (receiver.stdout.read().split(), receiver.wait()) == (EXCHANGES, 0)
    assert (sender.stdout.read().split(), sender.wait()) == (EXCHANGES[:-1], -signal.SIGKILL)
    until(lambda: not any(daemon.status()["endpoints"] for daemon in daemons))
    if len(daemons) == 1:
        assert daemons[0].status()["direct"]["messages"] > 0


@pytest.mark.parametrize("mix", [mix for mix in MIXES if "and" in mix])
def test_either_fabricctl_explains_a_hang_on_either_daemon(cluster, client, mix):
    daemons = start(cluster, *MIXES[mix])
    old, new = hang(client, daemons)
    for release in (OLD, NEW):
        for daemon in daemons:
            report = ask(release, daemon, "why", "--json", "--interval", 0.05, status=1)
            waits = {
                each["address"]: [(w["peer"], w["tag"]) for w in each["waits"]]
                for each in report["endpoints"]
            }
            assert waits == {old: [(new, 8)], new: [(old, 8)]}
            assert [finding["kind"] for finding in report["findings"]] == ["mismatch"]
            assert not report["silent_nodes"]


def test_a_job_on_an_old_daemon_is_listed_with_its_traffic_unknown(cluster, client):
    a, b = start(cluster, [OLD, NEW], "tcp")
    for daemon, name, peer in ((a, "one", "b/two"), (b, "two", "a/one")):
        client(NEW, daemon, "hang", name, peer, FABRIC_JOB=name)
    until(lambda: (a.endpoint("one") or {}).get("posted") and (b.endpoint("two") or {}).get("posted"))
    for daemon, sent in ((a, None), (b, 5)):  # an old daemon does not pass the question on either
        listed = ask(NEW, daemon, "jobs", "--json")["jobs"]
        assert [(job["job"], job["tx_bytes"]) for job in listed] == [("one", None), ("two", sent)]


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_either_fabricctl_shows_and_pings_either_daemon(cluster, client, kind):
    a, b = start(cluster, [OLD, NEW], kind)
    hang(client, [a, b])
    for release, daemon, peer, endpoint in [(NEW, a, "b", "old"), (OLD, b, "a", "new")]:
        status = ask(release, daemon, "status", "--json")
        assert [(each["node"], each["state"]) for each in status["peers"]] == [(peer, "up")]
        assert [(each["name"], each["posted"]) for each in status["endpoints"]] == [(endpoint, 1)]
        assert {endpoint, "r0", "r1"} <= set(ask(release, daemon, "status").split())
        assert "only the tag differs" in ask(release, daemon, "why", "--interval", 0.05, status=1)
        assert ask(release, daemon, "ping", peer, "--count", 1).count("1/1") == 2
    for command, status in [(["status"], 0), (["why", "--interval", 0.05], 1)]:
        released, today = (ask(*asker, *command, "--json", status=status) for asker in [(OLD, a), (NEW, b)])
        assert keys(released) - keys(today) == set()
