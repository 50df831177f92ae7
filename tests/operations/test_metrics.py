import contextlib
import http.client
import os
import re
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nodefabric.sync
from harness.daemons import PATIENCE, until
from nodefabric._daemon.control import request

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/alerts.yml"

pytestmark = pytest.mark.slow


def get(address, path="/metrics", method="GET"):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(address):
    """The sum of each metric's samples."""
    totals = {}
    for family in text_string_to_metric_families(get(address)[1]):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


@pytest.fixture
def watched(cluster):
    """Two daemons, and where the first serves its metrics."""
    a, b = cluster.make("a", "b")
    address = cluster.address(0, 9)
    a.configure('metrics = "{}:{}"\n'.format(*address) + a.config_text)
    a.start(wait=False)
    b.start()
    until(lambda: b.peer("a")["state"] == "up")
    return a.wait_ready(), b, address


def test_metrics_follow_the_node_and_name_no_endpoint(watched):
    a, b, address = watched
    assert [c.laddr.port for c in psutil.Process(b.pid).net_connections("tcp") if c.status == "LISTEN"] == [
        address[1] - 9
    ], "a daemon without `metrics` listens on its rail alone"
    with nodefabric.sync.open("secret", socket=a.socket), nodefabric.sync.open(socket=b.socket) as sender:
        sender.send("a/secret", bytes(50_000))
        until(lambda: scrape(address)["fabricd_unexpected_messages"] == 1)
        metrics = scrape(address)
        assert (metrics["fabricd_endpoints"], metrics["fabricd_link_up"]) == (1, 1)
        assert (
            metrics["fabricd_link_received_bytes_total"] > 50_000 > metrics["fabricd_link_sent_bytes_total"]
        )
        assert (metrics["fabricd_link_encrypted"], metrics["fabricd_rail_auth_failures_total"]) == (0, 0)
        assert "secret" not in get(address)[1]
    request("restart", socket=a.socket, force=True, timeout=120)
    assert scrape(address)["fabricd_restarts_total"] == 1
    b.stop()
    until(lambda: scrape(address)["fabricd_peer_up"] == 0)


def test_metrics_see_what_goes_through_a_direct_ring(watched):
    a, _, address = watched
    with nodefabric.sync.open(socket=a.socket) as sender, nodefabric.sync.open(socket=a.socket) as receiver:
        while not a.status()["direct"]["messages"]:
            sender.send(receiver.address, bytes(100))
            receiver.recv()
        receiver.flush()
        for _ in range(5):
            sender.send(receiver.address, bytes(100))
        metrics = scrape(address)
    assert (metrics["fabricd_direct_rings"], metrics["fabricd_unexpected_messages"]) == (1, 5)
    assert (metrics["fabricd_direct_messages_total"], metrics["fabricd_direct_bytes_total"]) == (6, 600)


def test_traffic_by_user_is_there_only_once_it_is_turned_on_and_outlasts_its_endpoints(watched):
    a, b, address = watched
    with nodefabric.sync.open(socket=a.socket) as sender, nodefabric.sync.open(socket=b.socket) as receiver:
        sender.send(receiver.address, bytes(700))
    assert "uid=" not in get(address)[1]
    a.configure("metrics_by_user = true\n" + a.config_text)
    request("restart", socket=a.socket, force=True, timeout=120)
    page = get(address)[1]
    for name, value in {
        "sent_bytes_total": 700,
        "received_bytes_total": 0,
        "messages_total": 1,
        "jobs": 0,
    }.items():
        assert f'fabricd_user_{name}{{uid="{os.getuid()}"}} {value}.0\n' in page


def test_bad_and_idle_callers_do_not_keep_a_scraper_out(watched):
    a, _, address = watched
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]
        for caller, words in zip(callers[-3:], (b"\r\n\r\n", b"\xff" * 20_000, b"GET /met"), strict=True):
            caller.sendall(words)
        assert [get(address, "/x")[0], get(address, method="POST")[0], get(address)[0]] == [404, 405, 200]
        assert psutil.Process(a.pid).num_fds() < 80
        a.stop()


def test_taken_metrics_port_is_one_line(cluster):
    address = cluster.address(0, 9)
    (daemon,) = cluster.make("a", metrics="{}:{}".format(*address))
    with socket.create_server(address):
        assert daemon.start(wait=False).process.wait(PATIENCE) == 1
    assert re.fullmatch(r"\S+ fabricd: cannot serve metrics on .*: Address already in use.*\n", daemon.log())


def test_alert_rules_fire_on_metrics_that_exist(watched, tool):
    page = get(watched[2])[1]
    promtool = tool("promtool")
    subprocess.run([promtool, "check", "metrics"], input=page, text=True, check=True)
    subprocess.run([promtool, "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)
    rules, manual = ALERTS.read_text(), (ROOT / "docs/reference/monitoring.md").read_text()
    assert set(re.findall(r"\b(?:fabricd|process)_\w+", rules)) <= set(scrape(watched[2]))
    assert all(f"`{name}`" in manual for name in re.findall(r"alert: (\w+)", rules))
