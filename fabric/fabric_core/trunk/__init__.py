"""One reliable stream of frames between two nodes, over any number of links.

- `trunk` delivers each frame once, and works around links that fail.
- `scheduler` picks the next frame and its link, from the measurements in `gauge`.
- `sequence` numbers frames and drops repeats.
- `link` is the base class of every link, and does the acks. `loopback` is a node's link to itself.
- `deferral` lets an ack wait for an answer.
- `stream` parses a byte stream into frames, and `records` encrypts such a stream.
"""
