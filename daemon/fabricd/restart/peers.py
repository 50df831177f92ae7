"""Whether a new config would still join this node to the peers that it is linked to now."""

from collections.abc import Sequence

import msgspec

from fabric_core.crypto.policy import compatible
from fabric_core.wire.handshake import Advert
from fabricd.errors import StartupError
from fabricd.network.pairing import may_join


class LivePeer(msgspec.Struct):
    node: str
    keys: tuple[str, ...]  # the fingerprints of the keys that it accepts
    rails: tuple[Advert, ...]
    cut: tuple[tuple[Advert, str], ...] = ()  # pairs with no link: our rail, and the name of the peer's

    def is_cut(self, ours: Advert, theirs: Advert) -> bool:
        """Whether no link comes up between these two rails now.

        Our IP rail is identified by its address, since another address may mean another cable. An RDMA rail
        is identified by its name.
        """
        return any(
            name == theirs.name and (old.address == ours.address if ours.address else old.name == ours.name)
            for old, name in self.cut
        )


def check_peers(peers: Sequence[LivePeer], keys: Sequence[str], rails: Sequence[Advert]) -> None:
    """Raise `StartupError` if this node would lose a peer when it has these `keys` and `rails`."""
    cut_off = {peer.node: reason for peer in peers if (reason := _obstacle(peer, keys, rails))}
    if cut_off:
        (node, reason), *others = sorted(cut_off.items())
        more = f" (and from {len(others)} more)" * bool(others)
        raise StartupError(f'it would be cut off from node "{node}"{more}, which {reason}, or use --force')


def _obstacle(peer: LivePeer, keys: Sequence[str], rails: Sequence[Advert]) -> str:
    if not set(keys) & set(peer.keys):
        return "accepts none of the keys in key_file. Add the new key on every node before you remove the old"
    working = [theirs for theirs in peer.rails if theirs.address]
    pairs = [(ours, theirs) for ours in rails for theirs in working if may_join(ours, theirs)]
    if peer.rails and not pairs:  # a peer that has just joined has not listed its rails yet
        return "has no working rail of the same name and kind as any here. Keep one until both have new ones"
    whole = [pair for pair in pairs if not peer.is_cut(*pair)]
    if pairs and not whole:
        return (
            f"has no link up on rail {pairs[0][0].name}, nor on any other that would be left. Mend that first"
        )
    pairs = whole
    if not pairs or any(compatible(ours.encryption, theirs.encryption) for ours, theirs in pairs):
        return ""
    ours, theirs = pairs[0]
    return (
        f'has encryption "{theirs.encryption}" on rail {theirs.name}, where this node would have '
        f'"{ours.encryption}". Take every node to "preferred" first'
    )
