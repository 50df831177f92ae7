"""Keeps rails open and peers joined: everything about links except the bytes that they carry.

- `network` ties the parts together, and `local` opens this node's rails.
- `connector` plans the links to one peer, from what `remote` knows of it and the rules in `pairing`.
- `managed` keeps one link up, and `retry` paces its dials. `dead_ends` notices that there is no route.
- `seed` makes the first contact with a peer, at an address from the config, the `book` or a `lookup`.
- `gossip` spreads the book among nodes, and `namesakes` finds two nodes with one name.
"""

from fabricd.network.network import Network

__all__ = ["Network"]
