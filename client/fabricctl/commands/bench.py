"""`fabricctl bench NODE`."""

import secrets

import click

import nodefabric.sync
from fabric_core.limits import MIB
from fabricctl import common, speed


@click.command()
@common.node_argument
@click.option("--seconds", type=click.FloatRange(0.01, 60), default=0.5, help="How long each figure takes.")
@common.json_option
@common.socket_option
def command(node: str, seconds: float, as_json: bool, socket: str | None) -> None:
    """Measure latency, rate and bandwidth to NODE.

    The daemon there starts the other end, so the figures are those that two programs would see.
    """
    name = f"bench-{secrets.token_hex(4)}"
    peer = f"{node}/{name}.echo"
    with common.fabric_errors(), nodefabric.sync.open(name, socket=socket) as endpoint:
        naming = endpoint.irecv(source=peer)  # naming the node makes the daemon connect to it
        common.ask("bench", socket, timeout=15.0, node=node, name=name, echo=f"{name}.echo")
        naming.cancel()
        latency = speed.measure(endpoint, peer, 8, 0, seconds) * 1e6
        rate = 1 / speed.measure(endpoint, peer, 8, 64, seconds)
        copied, in_place = (
            MIB / speed.measure(endpoint, peer, MIB, 16, seconds, shared) for shared in (False, True)
        )
        speed.dismiss(endpoint, peer)
    if as_json:
        figures = {"messages_per_s": rate, "bytes_per_s": copied, "alloc_bytes_per_s": in_place}
        rounded = {key: round(value) for key, value in figures.items()}
        common.print_json({"node": node, "latency_us": round(latency, 2), **rounded})
        return
    click.echo(f"latency    {latency:>12,.1f} µs          8 B, one way")
    click.echo(f"rate       {rate:>12,.0f} messages/s  8 B, 64 at a time")
    for bandwidth, source in ((copied, "ordinary buffers"), (in_place, "alloc()")):
        click.echo(f"bandwidth  {bandwidth / 1e6:>12,.1f} MB/s        1 MiB from {source}")
