import pytest

import nodefabric


@pytest.fixture(params=["two nodes", "one node"])
async def pair(request, shared_nodes):
    """A sender and a receiver."""
    a, b = shared_nodes
    far = b if request.param == "two nodes" else a
    async with nodefabric.open(socket=a.socket) as sender, nodefabric.open(socket=far.socket) as receiver:
        yield sender, receiver
        for endpoint in sender, receiver:
            await endpoint._close(abort=True)


@pytest.fixture
def blocking_pair(shared_nodes):
    a, b = shared_nodes
    with nodefabric.sync.open(socket=a.socket) as sender, nodefabric.sync.open(socket=b.socket) as receiver:
        yield sender, receiver
        sender._close(True, None)
