"""An endpoint: its attachment to the daemon, and its blocking and asyncio interfaces.

`blocking` and `asynchronous` extend `base`, and differ only in how they wait; `loop` does the waiting for
asyncio. `attachment` opens and closes the endpoint, `heap` is behind `alloc()`, and `objects` is behind
`send_object()`.
"""
