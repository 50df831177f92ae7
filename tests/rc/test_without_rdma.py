"""A daemon on a machine that has no RDMA device, or no pyverbs."""

import sys

import pytest

from fabric_core.config import Config
from fabricd.rails.base import RailDown
from fabricd.rails.verbs import library, ports
from fabricd.rails.verbs.rc import RcRail
from harness.rdma import Site, await_links, links, rails
from harness.streams import CheckedStream

RAILS = [{"name": kind, "kind": kind, "device": "absent_0"} for kind in ("ud", "rc")]


@pytest.mark.slow
def test_verbs_rails_are_down_with_the_reason_and_tcp_carries_the_messages(tmp_path):
    with Site(tmp_path) as site:
        a, b = site.start(site.add("a", RAILS, ["b"]), site.add("b", RAILS, ["a"]))
        await_links(a, b, tcp="up")
        with CheckedStream(a, b, count=50):
            pass
        for report in (rails(a), links(a, b)):
            for kind in ("ud", "rc"):
                assert report[kind]["state"] == "down" and "RDMA device" in report[kind]["reason"]
        assert "pyverbs" not in str(a.status())


@pytest.mark.parametrize("key_file", [None, ("key",)])
def test_with_no_device_nothing_is_found_and_nothing_is_said(tmp_path, monkeypatch, key_file):
    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    assert RcRail.find(Config(key_file=key_file), ()) == []


def test_missing_pyverbs_comes_with_both_ways_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs", None)
    monkeypatch.setattr(library, "_import", library._import.__wrapped__)
    with pytest.raises(RailDown, match=r"python3-pyverbs.*fabricctl build-pyverbs"):
        library.load()
