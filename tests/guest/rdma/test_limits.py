"""The cap on pairs, a short memlock, what a remote key allows, and rails that nobody configured."""

import pytest

from fabric_core.config import RailConfig
from fabric_core.limits import KIB
from fabric_core.native.memory import borrow
from fabric_core.rc.pins import Pins
from fabricd.rails.verbs import ports
from fabricd.rails.verbs.device import Device
from fabricd.rails.verbs.rc_pairs import Domain
from harness.rdma import Site, await_links, counting, links, rails, share, until, verbs_rails
from harness.streams import CheckedStream

pytestmark = pytest.mark.usefixtures("guest_only")

# Room for the receive queue and one pair, and not for a chunk. Root is exempt from memlock by a capability.
SHORT_MEMLOCK = ("setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={1420 * KIB}")
# Soft-RoCE has shared receive queues, so this refuses them as irdma would.
NO_SHARED_QUEUE = """
from fabricd.rails.verbs.library import load

def refuse(*_):
    raise load().PyverbsRDMAError("Failed to create SRQ", 95)

load().SRQ = refuse
"""


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """`hub` may have one pair, `poor` can register nothing more, and `free` shares no receive queue."""
    with Site(tmp_path_factory.mktemp("three")) as site:
        keys = {"mtu": 1024, "service_level": 3, "traffic_class": 104}
        hub = site.add("hub", verbs_rails(0, ["rc"], 1, max_pairs=1, **keys), peers=["poor", "free"])
        poor = site.add("poor", verbs_rails(1, ["rc"], 1), peers=["hub"], prefix=SHORT_MEMLOCK)
        free = site.add("free", verbs_rails(1, ["rc"], 1), ["hub"], site.running_first(NO_SHARED_QUEUE))
        site.start(hub, poor, free)
        for peer in (poor, free):
            await_links(hub, peer, rc0="idle")
        yield hub, poor, free


def test_both_ends_opening_at_once_make_one_pair(three):
    hub, _, free = three
    with CheckedStream(hub, free, [100]) as there, CheckedStream(free, hub, [100]) as back:
        await_links(hub, free, rc0="up")
        there.advance(), back.advance()
    assert rails(hub)["rc0"]["pairs"] == rails(free)["rc0"]["pairs"] == 1
    assert [rails(each)["rc0"]["shared_receives"] for each in (hub, free)] == [True, False]


def test_at_the_cap_a_busy_peer_takes_the_pair_of_a_quiet_one(three):
    hub, poor, free = three
    for busy, quiet in (free, poor), (poor, free):
        with CheckedStream(busy, hub, [100]):
            await_links(hub, busy, rc0="up")
        assert links(hub, quiet)["rc0"]["state"] == "idle"


def test_a_short_memlock_means_copying_in_both_directions(three):
    hub, poor, _ = three
    for source, target in (hub, poor), (poor, hub):
        with CheckedStream(source, target, [256 * KIB], window=2) as stream:
            await_links(source, target, rc0="up")
            with counting(source, target) as carried:
                stream.advance(8)
        assert share(carried, "rc") > 0.5
    assert rails(poor)["rc0"]["registrations_refused"]
    until(lambda: any("memlock" in notice for notice in poor.status()["notices"]))


def hiding(side):
    """A prefix that hides one side's devices from a daemon, so that it finds only its own."""
    script = f'for d in /sys/class/infiniband/rxe_{side}*; do mount -t tmpfs none $d/ports; done; exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, "sh"


def test_daemons_with_no_rail_in_their_config_find_and_pair_their_devices(tmp_path):
    with Site(tmp_path) as site:
        a, b = site.start(site.add("a", None, ["b"], hiding("b")), site.add("b", None, ["a"], hiding("a")))
        with CheckedStream(a, b, [64 * KIB]) as stream:
            names = [f"rxe_a{rail}.1-{kind}" for rail in (0, 1) for kind in ("ud", "rc")]
            await_links(a, b, **dict.fromkeys(names, "up"))
            stream.advance(20)
        now = links(a, b)
        assert [now[name]["peer_rail"] for name in names] == [name.replace("_a", "_b") for name in names]
        assert {"gid": "10.10.1.1", "gid_index": 1, "mtu": 4096}.items() <= rails(a)[names[-1]].items()


@pytest.mark.parametrize(
    ("verb", "lent", "offset", "allowed"),
    [
        ("READ", True, 0, True),
        ("READ", True, 1, False),
        ("READ", True, -1, False),
        ("WRITE", True, 0, False),
        ("READ", False, 0, False),
        ("WRITE", False, 0, False),
    ],
)
async def test_a_remote_key_reads_what_was_lent_and_allows_nothing_else(verb, lent, offset, allowed):
    (port,) = [port for port in ports.list_ports() if port.device == "rxe_a1"]
    device = Device(RailConfig(name="r"), port, lambda: None)
    verbs, secret = device.verbs, bytearray(range(256))
    pin = Pins(Domain(device), KIB).acquire(borrow(secret, True), 100, 50, lent)
    landing, queue = device.block(4096), verbs.CQ(device.context, 8)
    pair, _ = device.queue_pair(verbs.IBV_QPT_RC, queue, 4, 4)
    # Joined to itself, and open to writes, so that only the key can refuse.
    attributes = device.attributes()
    attributes.qp_access_flags = verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_REMOTE_WRITE
    attributes.ah_attr = device.vector(device.source.hop_to(device.address))
    attributes.dest_qp_num, attributes.max_rd_atomic, attributes.max_dest_rd_atomic = pair.qp_num, 1, 1
    attributes.timeout, attributes.retry_cnt = 14, 1
    pair.to_rts(attributes)
    element = verbs.SGE(landing.memory.address(), 50, landing.key)
    request = verbs.SendWR(opcode=getattr(verbs, f"IBV_WR_RDMA_{verb}"), num_sge=1, sg=[element])
    request.set_wr_rdma(pin.handle.rkey, pin.memory.address() + 100 + offset)
    pair.post_send(request)
    (completion,) = until(lambda: queue.poll(1)[1])
    assert (completion.status == verbs.IBV_WC_SUCCESS) == allowed
    assert landing.memory.read(0, 50) == (secret[100:150] if allowed else bytes(50))
    assert secret == bytearray(range(256))
    device.close()
