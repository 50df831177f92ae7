"""How `fabric://node:port` maps to an endpoint.

Dask splits every address into a host and a port, so ours have both. A port that the user chose names an
endpoint of its own, which takes only connect requests. A port that we chose is above TCP's range. Its
quotient by `SLOTS` names a process's shared endpoint, and its remainder one of that process's listeners.
"""

from __future__ import annotations

from typing import Final

from distributed.comm.addressing import parse_host_port

PREFIX: Final = "fabric://"
MAX_FIXED_PORT: Final = 65535
SLOTS: Final = 1000  # ports for each process; the first is its own address as a client, and not a listener
ENDPOINT_NUMBERS: Final = range(10_000, 100_000)


def split(location: str) -> tuple[str, int]:
    """The host and the port. Either may be missing, and is then empty or 0."""
    try:
        host, port = parse_host_port(location.removesuffix(":"), 0)
    except ValueError:
        port = -1
    if not 0 <= port < ENDPOINT_NUMBERS.stop * SLOTS:
        raise ValueError(f"bad address {PREFIX + location!r}: write it as {PREFIX}NODE:PORT")
    return host, port


def join(node: str, port: int) -> str:
    return f"{PREFIX}{node}:{port}"


def endpoint_name(port: int) -> str:
    return f"dask-port-{port}" if port <= MAX_FIXED_PORT else f"dask-{port // SLOTS}"


def refuse_encryption(location: str, options: dict[str, object]) -> None:
    if options.get("require_encryption"):
        raise RuntimeError(
            f"Dask's configuration requires encryption, and {PREFIX}{location} has none. "
            "Use tls://, or unset distributed.comm.require-encryption"
        )
