"""`status`, `why` and the metrics see what goes by direct links."""

import json
import threading
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.ctl import fabricctl
from harness.daemons import PATIENCE, until
from harness.links import Partner, borrowed, lent, link, sever, stopped
from harness.namespaces import links_of

MIB = 1 << 20
COUNTERS = "direct_link_messages", "direct_link_bytes", "link_sent_bytes", "link_received_bytes"

pytestmark = pytest.mark.slow


def total(daemon, field):
    return sum(each[field] for each in links_of(daemon))


def pass_on_links(daemons, one, other, size):
    with stopped(*daemons):
        sending = one.isend(other.address, bytes(size))
        other.recv(timeout=PATIENCE)
        sending.wait(PATIENCE)


def test_status_counts_one_link_on_each_rail_and_the_bytes_that_they_have_ever_carried(nodes, pair):
    a, b = nodes
    status = json.loads(fabricctl("status", "--json", "--socket", a.socket).stdout)
    with borrowed(a) as sockets:
        assert status["direct"]["links"] == lent(b) == len(sockets) == len(status["rails"])
    fields = (a, "tx_bytes"), (b, "rx_bytes"), (a, "rx_bytes"), (b, "tx_bytes")
    before = [total(*field) for field in fields]

    def counted():
        moved = [total(*field) - start for field, start in zip(fields, before, strict=True)]
        return [round(count / MIB) for count in moved] == [8, 8, 0, 0]

    pass_on_links(nodes, *pair, 8 * MIB)
    until(counted)
    assert sever(a)
    until(lambda: lent(a) == lent(b) == 0)
    assert counted()


def test_status_and_why_see_what_has_come_by_a_link_and_lies_unreceived(nodes, pair):
    one, other = pair
    b, name = nodes[1], other.address[2:]
    with stopped(*nodes):
        for _ in range(5):
            one.send(other.address, b"", 7)
        sending = one.isend(other.address, bytes(MIB), 9)
        other.probe(tag=9, timeout=PATIENCE)
    assert b.endpoint(name)["unexpected"] == 6
    waiting = threading.Thread(target=other.recv, args=[one.address, 8])
    waiting.start()
    try:
        until(
            lambda: "only the tag differs" in fabricctl("why", "--socket", b.socket, "--interval", 0.1).stdout
        )
    finally:
        one.send(other.address, b"", 8)
        waiting.join()
    other.wait_all([other.irecv() for _ in range(6)], PATIENCE)
    sending.wait(PATIENCE)
    assert b.endpoint(name)["unexpected"] == 0


def test_status_counts_what_waits_for_a_stopped_receiver(nodes, opener):
    a, b = nodes
    ep = opener(a)
    with Partner(b, "    input()\n    [ep.recv() for _ in range(6)]\n    hang()", ep, a) as partner:
        name = partner.address[2:]
        with stopped(partner):
            with stopped(a, b):
                for _ in range(5):
                    ep.send(partner.address, b"")
                ep.isend(partner.address, bytes(MIB))
            until(lambda: b.endpoint(name)["unexpected"] == 6)
        partner.go_on()
        until(lambda: b.endpoint(name)["unexpected"] == 0)


def test_the_metrics_count_links_and_their_traffic(cluster, opener):
    daemons = cluster.make("a", "b")
    place = "{}:{}".format(*cluster.address(0, 9))
    daemons[0].configure(f'metrics = "{place}"\n' + daemons[0].config_text)
    cluster.join(daemons)

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{place}/metrics"
        ) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    one, other = map(opener, daemons)
    link(daemons, one, other)
    before = until(lambda: (metrics := scrape())["fabricd_direct_links"] == 1 and metrics)
    for size in 1000, 3000, 4 * MIB:
        pass_on_links(daemons, one, other, size)
    pass_on_links(daemons, other, one, 2 * MIB)

    def has_risen():
        now = scrape()
        messages, short, sent, received = (
            now[f"fabricd_{n}_total"] - before[f"fabricd_{n}_total"] for n in COUNTERS
        )
        return (messages, short, sent // MIB, received // MIB) == (2, 4000, 4, 2)

    until(has_risen)
