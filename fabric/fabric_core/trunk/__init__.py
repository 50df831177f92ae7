"""One reliable stream between two nodes, over any number of links."""
