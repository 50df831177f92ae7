"""Any client can name any node, so the names that lead nowhere must not pile up."""

import collections
from types import SimpleNamespace
from unittest.mock import Mock

from fabric_core.config import parse_config
from fabricd.network import Network
from fabricd.network.seed import Seed
from harness.daemons import eventually


def network_of(peers):
    node = SimpleNamespace(name="a", peers=peers)
    config = parse_config('[peers]\nlisted = ["127.0.0.1"]')
    network = Network(config, b"", node, None, None)
    network.local.rails["r0"] = Mock(on_demand=False, **{"config.kind": "tcp"})
    network.local.running = True
    return network


def wanted_peer():
    return SimpleNamespace(joined=False, wanted=True, trunk=Mock(links=[]))


async def test_names_that_nobody_waits_for_are_forgotten_and_dialled_no_more(monkeypatch):
    dials = collections.Counter()

    async def refuse(seed):
        dials[seed._remote.name] += 1
        raise ConnectionRefusedError

    monkeypatch.setattr(Seed, "_introduce", refuse)
    peers = {"awaited": wanted_peer()}
    network = network_of(peers)
    network.wanted("listed")
    network.wanted("awaited")
    typos = [f"typo{number}" for number in range(1000)]
    for name in typos:
        peers[name] = wanted_peer()
        network.wanted(name)
        del peers[name]
    remembered = set(network._connectors)
    assert {"listed", "awaited"} < remembered and len(remembered) < 100

    # Were a name wanted again, its forgotten connector would never hear of the links, and dial for ever.
    peers.update({name: wanted_peer() for name in typos})
    await eventually(lambda: all(dials[name] >= 2 for name in remembered))
    network.local.running = False
    assert set(dials) == remembered
