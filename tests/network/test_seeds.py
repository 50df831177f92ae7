"""One seed address is a whole cluster's config, with or without DNS. No two machines share a name unseen."""

import pytest

import nodefabric.sync
from fabric_core.limits import MAX_KNOWN_NODES
from fabricd.network.book import AddressBook, Entry
from fabricd.network.gossip import FOLLOWED
from harness.daemons import until
from harness.namespaces import links_of, problems_of, start_all
from harness.streams import CheckedStream, exchange
from nodefabric._daemon.control import request

SEED = {"head": ["198.18.0.1"]}
SMALL = [8]
HERE, THERE = (("tcp", "198.18.0.2", 7470),), (("tcp", "198.18.0.3", 7470),)
long = pytest.mark.long


def plug_in(testbed, *names, hosts=""):
    rail = testbed.add_rail(*names, switched=True)
    for name in names:
        testbed.name_hosts(name, hosts)
    return rail


def all_know(count, *daemons):
    until(lambda: all(daemon.status()["known_nodes"] == count for daemon in daemons))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, pytest.param("udp", marks=long)])
def test_nodes_that_list_only_the_head_reach_each_other_even_once_it_is_gone(testbed, kind):
    plug_in(testbed, "head", "b", "c")
    rails = [{"name": "r0", "interface": "r0", "kind": kind}] if kind else []
    head, b, c = start_all(*(testbed.daemon(name, rails, SEED) for name in ("head", "b", "c")))
    all_know(2, head, b, c)
    assert b.peer("c") is None  # no link is made until a program needs it
    assert request("locate", socket=b.socket, host="198.18.0.3")["node"] == "c"
    head.stop()
    exchange(b, c, 2, SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [SEED, pytest.param(None, marks=long)])
def test_status_is_not_healthy_while_a_message_waits_for_an_unlisted_node_behind_a_firewall(testbed, seed):
    rail = plug_in(testbed, "head", "b", "c", hosts="" if seed else "198.18.0.3 c\n")
    rail.filter("ip saddr 198.18.0.2 meta l4proto tcp reject with tcp reset", "c")
    head, b, c = start_all(*(testbed.daemon(name, peers=seed) for name in ("head", "b", "c")))
    all_know(2 if seed else 0, head, b, c)
    with (
        nodefabric.sync.open("sink", socket=c.socket),
        nodefabric.sync.open(socket=b.socket, connect_timeout=60) as sender,
    ):
        mistyped = sender.isend("cc/sink", b"")
        until(lambda: "does not resolve" in (b.peer("cc") or {}).get("reason", ""))
        assert problems_of(b) == ""
        mistyped.cancel()
        sending = sender.isend("c/sink", b"")
        until(lambda: "to c: no link is up" in problems_of(b))
        rail.heal()
        sending.wait()
        until(lambda: problems_of(b) == "")


@long
def test_a_program_that_names_a_node_before_it_starts_finds_it_when_it_does(testbed):
    plug_in(testbed, "head", "b", "c")
    _, b = start_all(*(testbed.daemon(name, peers=SEED) for name in ("head", "b")))
    with nodefabric.sync.open(socket=b.socket, connect_timeout=60) as sender:
        sending = sender.isend("c/sink", b"early")
        until(lambda: "does not resolve" in (b.peer("c") or {}).get("reason", ""))
        with nodefabric.sync.open("sink", socket=testbed.daemon("c", peers=SEED).start().socket) as sink:
            assert bytes(sink.recv(timeout=30).data) == b"early"
            sending.wait()


@long
def test_it_is_enough_that_the_head_lists_the_others(testbed):
    workers = [f"w{n}" for n in range(FOLLOWED + 2)]
    rail = plug_in(testbed, "head", *workers)
    peers = {name: [rail.addresses[name]] for name in workers}
    daemons = start_all(testbed.daemon("head", peers=peers), *map(testbed.daemon, workers))
    all_know(len(workers), *daemons)
    exchange(*daemons[-2:], 2, SMALL)


@long
@pytest.mark.parametrize("cold", [False, True])
def test_news_goes_on_spreading_after_the_seed_restarts(testbed, cold):
    plug_in(testbed, "head", "b", "c", "d")
    head, b, c = start_all(*(testbed.daemon(name, peers=SEED) for name in ("head", "b", "c")))
    all_know(2, head, b, c)
    if cold:
        head.kill()
        head.start()
    else:
        request("restart", socket=head.socket, timeout=120, force=True)
    d = testbed.daemon("d", peers=SEED).start()
    all_know(3, head, b, c, d)
    head.stop()
    request("restart", socket=b.socket, timeout=120, force=True)  # it keeps what it has learned
    exchange(b, d, 2, SMALL)


@long
def test_a_node_that_returns_at_another_address_is_found_there(testbed):
    plug_in(testbed, "head", "b", "c")
    _, b, c = start_all(*(testbed.daemon(name, peers=SEED) for name in ("head", "b", "c")))
    exchange(b, c, 2, SMALL)
    c.kill()
    testbed.host("c").ip("address flush dev r0", "address add 198.18.0.77/24 dev r0")
    c.start()
    with CheckedStream(b, c, SMALL, count=2):
        pass
    assert links_of(b, address="198.18.0.77:7470", state="up")


@pytest.mark.slow
@pytest.mark.parametrize("hostname", ["a.cluster.example", pytest.param("a", marks=long)])
def test_a_dns_that_has_only_full_names_is_enough(testbed, hostname):
    plug_in(testbed, "a", "b", hosts="198.18.0.1 a.cluster.example\n198.18.0.2 b.cluster.example\n")
    a, b = start_all(testbed.daemon("a", hostname=hostname), testbed.daemon("b"))
    with CheckedStream(a, b, SMALL, count=2):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=long)])
def test_hosts_with_one_short_name_take_the_full_names_that_peers_lists(testbed, whole):
    names = ["n1.rack1.example", "n1.rack2.example"]
    plug_in(testbed, "a", "b", hosts=f"198.18.0.1 {names[0]}\n198.18.0.2 {names[1]}\n")
    peers, hostnames = {name: [] for name in names}, names if whole else ["n1", "n1"]
    a, b = start_all(*(testbed.daemon(h, (), peers, name) for h, name in zip("ab", hostnames, strict=True)))
    assert [a.status()["node"], b.status()["node"]] == names
    assert request("locate", socket=a.socket, host=names[1])["node"] == names[1]
    exchange(a, b, 2, SMALL)


@pytest.mark.slow
def test_a_second_host_of_one_name_is_refused_and_named_while_the_first_works_on(testbed):
    plug_in(testbed, "head", "a", "b")
    head, a = start_all(testbed.daemon("head", peers=SEED), testbed.daemon("a", (), SEED, "n1.rack1.example"))
    with CheckedStream(a, head, SMALL, window=1) as stream:
        stream.advance(1)
        b = testbed.daemon("b", (), SEED, "n1.rack2.example").start()
        until(lambda: "198.18.0.2:7470 and 198.18.0.3:7470 have the same name" in problems_of(head))
        until(lambda: 'is also named "n1". To end the clash, set `node`' in b.peer("head").get("reason", ""))
        stream.advance(5)
    assert problems_of(b) == "peer head is down"


@long
def test_a_host_that_has_its_seeds_name_says_so(testbed):
    plug_in(testbed, "a", "b")
    _, b = start_all(*(testbed.daemon(h, (), SEED, f"head.rack{n}.example") for n, h in enumerate("ab")))
    until(lambda: 'the node at 198.18.0.1:7470 is also named "head"' in problems_of(b))


def test_the_later_word_on_a_node_holds_in_whatever_order_it_is_heard():
    words = [Entry("b", 5, 1, HERE, ()), Entry("b", 6, 2, THERE, ())]
    for order in (words, words[::-1]):
        book = AddressBook("a")
        for entry in order:
            book.merge(entry)
        assert book.locators("b") == THERE


def test_a_witness_with_a_slow_clock_still_corrects_an_entry_and_a_repeat_is_no_news():
    book = AddressBook("a")
    book.merge(Entry("b", 1000, 1, HERE, ()))
    assert book.note_meeting("b", 2, THERE, (), now=5) and book.locators("b") == THERE
    assert not book.note_meeting("b", 2, THERE, (), now=2000)


def test_a_full_book_forgets_the_node_that_it_has_heard_of_least_lately():
    book = AddressBook("a")
    for number in range(MAX_KNOWN_NODES + 1):
        book.merge(Entry(f"n{number}", 1, 1, HERE, ()))
    assert len(book.entries) == MAX_KNOWN_NODES and not book.locators("n0") and book.locators("n1")
