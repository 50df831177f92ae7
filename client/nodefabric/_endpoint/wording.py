"""Names a request in an error message."""

from nodefabric._libnf.core import ANY, CLAIM, FLUSH, PROBE, REACH, RECEIVE, SEND, WATCH, Request


def describe(request: Request) -> str:
    """For example, `the receive from "b/sink" with tag 7`."""
    whom = "any source" if request.contact is None else f'"{request.contact.address}"'
    tag = "any tag" if request.tag == ANY else f"tag {request.tag}"
    if request.kind == SEND:
        return f"the send of {request.size} bytes to {whom} with {tag}"
    if request.kind == RECEIVE:
        return f"the receive from {whom} with {tag}"
    if request.kind in (PROBE, CLAIM):
        return f"the probe from {whom} with {tag}"
    if request.kind in (REACH, WATCH):
        return f"the wait for {whom}"
    return request.label or ("the flush" if request.kind == FLUSH else "the wait for the daemon")
