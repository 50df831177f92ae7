"""DistributedDataParallel under torchrun, on two nodes in namespaces."""

import pytest

from benchmarks.kit import engines
from harness.daemons import until

pytestmark = [pytest.mark.slow, pytest.mark.netns]

MODEL = {"width": 256, "batch": 8, "steps": 30}  # 1 MiB of gradients a step


def test_training_reaches_the_weights_of_gloo_though_a_rail_is_cut(testbed):
    engines.start_nodes(testbed, rails=2, mbit=200)
    spare, cut = testbed.rails  # torchrun's own store is plain TCP on the first
    with engines.torchrun(testbed) as ranks:
        expected = ranks.run("train", backend="gloo", **MODEL).digest
        assert len(expected) == 2 and len(set(expected)) == 1
        before = cut.sent_bytes("a")
        ranks.order("train", backend="fabric", **MODEL)
        until(lambda: cut.sent_bytes("a") > before + 2_000_000)
        cut.black_hole()
        before = spare.sent_bytes("a")
        assert ranks.result().digest == expected
        assert spare.sent_bytes("a") > before + 5_000_000, "the cut came too late to show anything"
        ranks.finish()
        # torchrun itself may log one: the agent that holds its store can leave the exit barrier first.
        errors = [path.read_text() for path in ranks.logs.rglob("stderr.log")]
        assert len(errors) == 2 and "Traceback" not in "".join(errors), errors
