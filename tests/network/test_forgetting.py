"""Any client can name any node, so the names that lead nowhere must not pile up."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from fabric_core.config import parse_config
from fabricd.network import Network


def network_of(peers):
    node = SimpleNamespace(name="a", peers=peers)
    config = parse_config('[peers]\nlisted = ["127.0.0.1"]')
    network = Network(config, b"", node, None, None)
    network.local.rails["r0"] = Mock(on_demand=False, **{"config.kind": "tcp"})
    network.local.running = True
    return network


async def test_names_that_nobody_waits_for_are_forgotten_and_dialled_no_more():
    peers = {}
    network = network_of(peers)
    network.wanted("listed")
    asked = []
    for number in range(1000):
        name = f"typo{number}"
        peers[name] = SimpleNamespace(joined=False, wanted=True, trunk=Mock(links=[]))
        network.wanted(name)
        asked.append(network._connectors[name])
        del peers[name]
    assert "listed" in network._connectors
    assert len(network._connectors) < 100

    # Were the name wanted again, a forgotten connector would never hear of the links, and dial for ever.
    (seed,) = asked[0]._seeds.values()
    seed.retry._attempt = dial = Mock(side_effect=OSError)
    peers["typo0"] = SimpleNamespace(joined=True, wanted=False, trunk=Mock(links=[]))
    network._connectors["listed"].remote.listed = False
    await asyncio.sleep(0.02)  # a later timer than the dial's, so it fires after it
    network.local.running = False
    dial.assert_not_called()
