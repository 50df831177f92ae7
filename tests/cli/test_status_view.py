import pytest

from fabricctl.common import console
from fabricctl.status_view import link_rates, problems, render
from harness.daemons import until


def link(state="up", tx_bytes=0, **more):
    return {
        "rail": "r0",
        "kind": "tcp",
        "state": state,
        "tx_bytes": tx_bytes,
        "rx_bytes": 0,
        "rtt_us": 31,
        "encrypted": False,
    } | more


def peer(node, state, *links, listed=True):
    return {"node": node, "state": state, "listed": listed, "links": links}


def status(*peers, rail="up"):
    rails = [{"name": "r0", "kind": "tcp", "state": rail}]
    healthy = {"compiled": True, "problems": [], "short_of_memory": False}
    return healthy | {"node": "a", "pid": 1, "rails": rails, "peers": peers, "endpoints": []}


def text(report, **options):
    screen = console()
    with screen.capture() as captured:
        screen.print(render(report, **options))
    return captured.get()


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (status(peer("b", "up", link(), link("idle"))), []),
        (status(peer("b", "down", listed=False)), []),
        (status(peer("b", "down", link("down"))), ["peer b is down"]),
        (status(peer("b", "degraded", link(), link("down"), listed=False)), ["a link to b on r0 is down"]),
        (status(rail="down"), ["rail r0 is down"]),
    ],
)
def test_a_down_rail_link_or_listed_peer_is_a_problem(report, expected):
    assert problems(report) == expected


def test_each_link_of_a_rail_has_its_own_rate():
    before = status(peer("b", "up", link(tx_bytes=100), link(tx_bytes=0)))
    after = status(peer("b", "up", link(tx_bytes=300), link(tx_bytes=4096)))
    rates = link_rates(before, after, 2.0)
    assert list(rates.values()) == [(100, 0), (2048, 0)]
    assert "2.0 KiB/s" in text(after, rates=rates)


def test_one_bad_peer_among_a_thousand_is_on_the_first_screen():
    healthy = [peer(f"n{number}", "up", link()) for number in range(999)]
    shown = text(status(*healthy, peer("z", "degraded", link(), link("down", reason="[red]cut\x1b[0m"))))
    assert len(shown.splitlines()) < 35
    assert r"[red]cut\x1b[0m" in shown
    assert "more peers, all up" in shown


def test_a_cause_is_given_once_however_many_links_it_brings_down():
    def refused(node, rail):
        return link(
            "down",
            rail=rail,
            reason=f'cannot reach node "{node}" on rail {rail} ([::1]:7): refused. Is it up?',
        )

    unplugged = link("down", reason="rail r0 is down: no carrier")
    report = status(
        *(
            peer(node, "down", unplugged, *(refused(node, rail) for rail in ("r1", "r1", "r2")))
            for node in "bc"
        )
    )
    report["rails"][0] |= {"state": "down", "reason": "no carrier"}
    assert text(report).splitlines()[-2:] == [
        "rail r0: no carrier",
        "b on r1, b on r2, c on r1, c on r2: refused. Is it up?",
    ]
    assert text(report).count("refused") == text(report).count("no carrier") == 1


@pytest.mark.slow
def test_a_peer_that_has_gone_has_one_reason_in_text_and_in_json(cluster):
    a, b = cluster.start("a", "b", rails=2, links=2, peer_timeout=0.5)
    b.kill()
    until(lambda: "is lost" in a.log() and all("refused" in each["reason"] for each in a.peer("b")["links"]))
    assert a.peer("b")["reason"].count("connection refused") == 1
    assert text(a.status()).count("connection refused") == 1
