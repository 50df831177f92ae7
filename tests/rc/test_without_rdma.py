"""A daemon on a machine that lacks pyverbs, or the device."""

import pytest

from harness.rdma import Site, await_links, links, rails
from harness.streams import CheckedStream

pytestmark = pytest.mark.slow

RAILS = [{"name": kind, "kind": kind, "device": "absent_0"} for kind in ("ud", "rc")]


@pytest.mark.parametrize(
    ("stand_in", "words"),
    [("import sys; sys.modules['pyverbs'] = None", "python3-pyverbs"), ("", "RDMA device")],
    ids=["no pyverbs", "no device"],
)
def test_verbs_rails_are_down_with_the_reason_and_tcp_carries_the_messages(tmp_path, stand_in, words):
    (tmp_path / "sitecustomize.py").write_text(stand_in)
    prefix = ("env", f"PYTHONPATH={tmp_path}")
    with Site(tmp_path) as site:
        a, b = site.start(site.add("a", RAILS, ["b"], prefix), site.add("b", RAILS, ["a"], prefix))
        await_links(a, b, tcp="up")
        with CheckedStream(a, b, count=50):
            pass
        for report in (rails(a), links(a, b)):
            for kind in ("ud", "rc"):
                assert report[kind]["state"] == "down" and words in report[kind]["reason"]
