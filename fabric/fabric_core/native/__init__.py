"""What Python cannot do fast: raw `memory`, a `fifo` queue, and the clock and spinner in `system`."""
