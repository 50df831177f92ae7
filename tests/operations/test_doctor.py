import copy
import json
import resource

import pytest

from fabricctl.diagnosis import Install, diagnose
from harness.daemons import until
from harness.namespaces import links_of

INSTALL = Install("1.0", True, 1024)
LINK = {
    "rail": "r0",
    "peer_rail": "r0",
    "kind": "udp",
    "address": "198.18.0.2:7470",
    "state": "up",
    "encrypted": True,
}
RAIL = {"name": "r0", "kind": "udp", "state": "up", "drained": False, "mtu": 9000}
HEALTHY = {
    "status": {
        "version": "1.0",
        "compiled": True,
        "notices": [],
        "problems": [],
        "rails": [RAIL | {"encryption": "preferred", "auth_failures": 0}],
        "peers": [{"node": "b", "state": "up", "listed": True, "release": "1.0", "links": [LINK]}],
    },
    "peer_settings": {"b": {"peer_timeout": 10.0, "mtus": {"r0": 9000}}},
    "black_holes": [],
    "nofile": 524288,
    "descriptors": 10,
    "memlock": 8 << 20,
    "sysctls": {"net.core.rmem_max": 4 << 20},
    "key": {"path": "/etc/fabricd/key", "mode": 0o640},
    "other_keys": [],
    "peer_timeout": 10.0,
    "rdma_devices": [],
}
ROCE = {"kind": "ud", "device": "mlx5_0", "lid": 0, "gid": "198.18.0.1"}


def changed(facts=None, status=None, rail=None, peer=None):
    made = copy.deepcopy(HEALTHY) | (facts or {})
    made["status"] |= status or {}
    made["status"]["rails"][0] |= rail or {}
    made["status"]["peers"][0] |= peer or {}
    return made


def test_healthy_node_has_no_finding():
    assert diagnose(HEALTHY, INSTALL) == []
    assert diagnose(changed({"memlock": None}, rail=ROCE | {"lid": 7, "gid": "fe80::1"}), INSTALL) == []


@pytest.mark.parametrize(
    ("facts", "check", "fix"),
    [
        (changed(status={"compiled": False}), "compiled", "wheel"),
        (changed(status={"version": "0.9"}, peer={"release": "0.9"}), "version", "fabricctl restart"),
        (changed(peer={"release": "0.9"}), "version", "finish the upgrade"),
        (changed({"descriptors": 300_000}), "nofile", "LimitNOFILE"),
        (changed({"sysctls": {"net.core.rmem_max": 212992}}), "buffers", "net.core.rmem_max=4194304"),
        (changed({"key": None}), "key", "keygen"),
        (changed({"key": {"path": "/k", "mode": 0o660}}), "key", "chmod g-w /k"),
        (changed({"rdma_devices": ["mlx5_0"]}), "rdma", "ud and rc"),
        (changed(rail=ROCE), "memlock", "LimitMEMLOCK"),
        (changed({"memlock": 1030 << 20}, rail=ROCE | {"memlock_needed": 14 << 20}), "memlock", "infinity"),
        (changed({"memlock": None}, rail=ROCE | {"gid": "fe80::1"}), "gid", "gid_index"),
        (changed({"memlock": None}, rail=ROCE | {"state": "down", "reason": "init"}), "rail", "rdma link"),
        (changed(rail={"drained": True}), "rail", "rail resume r0"),
        (changed(status={"notices": ["ARP may err. Set arp_ignore=1"]}), "rail", "Set arp_ignore=1"),
        (changed(peer={"state": "down", "reason": "refused"}), "reach", "start fabricd there"),
        (changed({"peer_settings": {"b": None}}), "reach", "stopped"),
        (changed({"peer_timeout": 20.0}), "timeout", "one config"),
    ],
)
def test_each_fault_is_one_finding_with_its_fix(facts, check, fix):
    (finding,) = diagnose(facts, INSTALL)
    assert finding.check == check and fix in finding.fix


def problems(done):
    findings = json.loads(done.stdout)["findings"]
    return [(each["check"], each["text"]) for each in findings if each["level"] == "problem"]


@pytest.mark.slow
def test_doctor_judges_the_daemon_and_not_its_own_process(cluster, fabricctl):
    a, b = cluster.start("a", "b")
    healthy = fabricctl(a, "doctor")
    assert healthy.returncode == 0 and "No problem found" in healthy.stdout
    assert b.status()["rails"][0]["strays"] == 0  # the probe of the MTU alarms nobody

    b.stop()
    cluster.key_file.chmod(0o644)
    resource.prlimit(a.pid, resource.RLIMIT_NOFILE, (512, 512))
    until(lambda: a.peer("b")["state"] == "down")
    sick = fabricctl(a, "doctor", "--json")
    assert sick.returncode == 1 and [check for check, _ in problems(sick)] == ["nofile", "key", "reach"]

    absent = fabricctl(b, "doctor")
    assert absent.returncode == 3 and "no daemon answers" in absent.stdout


@pytest.mark.slow
def test_doctor_reports_a_typed_key_with_the_steps_to_change_it(cluster, fabricctl):
    cluster.key_file.write_text("our cluster's key")
    (a,) = cluster.start("a")
    done = fabricctl(a, "doctor", "--json")
    assert [check for check, _ in problems(done)] == ["key"] and "[NEW, OLD]" in done.stdout


@pytest.mark.slow
@pytest.mark.netns
def test_doctor_finds_what_is_wrong_with_each_rail(testbed, fabricctl):
    a, b = testbed.start("a", "b", rails=4)
    _, uneven, narrow, cut = testbed.rails
    uneven.set_mtu(1400, "b")
    narrow.single_packets()
    narrow.filter("meta length > 1000 drop")
    cut.reset()
    until(lambda: links_of(a, rail=cut.name, state="down"))
    until(lambda: b.status()["rails"][1]["mtu"] == 1400)
    found = problems(fabricctl(a, "doctor", "--json"))
    assert [text.partition(":")[0] for _, text in found] == [
        "rail r3 does not reach b",
        "rail r1 has MTU 1500 here, and 1400 on b",
        "rail r2 carries small packets to b, and loses those of its MTU, 1500",
    ]


@pytest.mark.parametrize(
    ("link", "policy", "warned"),
    [
        ({}, "off", True),
        ({"address": "[::1]:7470"}, "off", False),
        ({"kind": "rc", "address": "198.18.0.2"}, "off", False),
        ({"kind": "rc", "address": "198.18.0.2"}, "preferred", True),
    ],
)
def test_plain_link_draws_a_warning_unless_it_is_on_loopback_or_on_trusted_rdma(link, policy, warned):
    facts = changed(rail={"encryption": policy}, peer={"links": [LINK | {"encrypted": False} | link]})
    assert [finding.check for finding in diagnose(facts, INSTALL)] == ["encryption"] * warned
