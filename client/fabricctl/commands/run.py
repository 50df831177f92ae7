"""`fabricctl run`: from its options to a plan for each host."""

import asyncio
import itertools
import math
import os
import shlex
import shutil
import sys

import click

from fabric_core.limits import MIB
from fabricctl.common import console, plain, read_text, socket_option
from fabricctl.launch import slurm
from fabricctl.launch.choice import daemon_answers, plan_private
from fabricctl.launch.hosts import Host, parse_hostfile, parse_hosts, place_ranks
from fabricctl.launch.launcher import Job, Launcher
from fabricctl.launch.messages import Prepare
from fabricctl.launch.programs import split_programs
from fabricctl.launch.site import HERE, Site, agent_command, is_here
from fabricctl.launch.terminal import open_closed_streams

MAX_PRIVATE_NODES = 64
MAX_HOSTFILE = 4 * MIB

Count = click.IntRange(min=1)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "-np", "--np", "size", type=Count, metavar="N", help="How many ranks. Default: one a slot."
)
@click.option(
    "--nodes",
    type=click.IntRange(1, MAX_PRIVATE_NODES),
    metavar="K",
    help="Use K private daemons on this machine.",
)
@click.option("--hosts", "-H", metavar="A,B:N", help="Start the ranks on these hosts, through ssh.")
@click.option("--hostfile", type=click.Path(readable=False), help="A host file of MPI or of a batch system.")
@click.option("--ppn", type=Count, metavar="N", help="Ranks on each host or node.")
@click.option("-x", "exports", multiple=True, metavar="NAME[=VALUE]", help="Give the ranks this variable.")
@click.option("--mpi4py", is_flag=True, help="Make `import mpi4py` resolve to nodefabric's MPI.")
@click.option("--tag-output", is_flag=True, help="Start each line with its rank.")
@click.option("--config", type=click.Path(readable=False), help="Use private daemons, with these settings.")
@click.option("--status", "inspect", is_flag=True, help="Show each node's status after the job.")
@click.option(
    "--grace",
    type=click.FloatRange(0, 86400),
    default=3.0,
    metavar="SECONDS",
    help="How long ranks have between a signal and SIGKILL. Default: 3.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Then show what the job waits for, end it, and exit with 124.",
)
@click.option(
    "--bind-to",
    type=click.Choice(["core", "none"], case_sensitive=False),
    default="none",
    help="Give each rank a core of its own. Default: none.",
)
@click.option("--ssh", default="ssh", envvar="FABRIC_SSH", metavar="COMMAND", help="ssh, with any options.")
@click.option(
    "--remote-python",
    default=sys.executable,
    metavar="PATH",
    help="On other hosts, the Python that has nodefabric.",
)
@socket_option
@click.argument(
    "program", nargs=-1, required=True, metavar="COMMAND [ARGUMENT]... [: -n M COMMAND [ARGUMENT]...]..."
)
def command(
    size: int | None,
    nodes: int | None,
    hosts: str | None,
    hostfile: str | None,
    ppn: int | None,
    exports: tuple[str, ...],
    mpi4py: bool,
    tag_output: bool,
    config: str | None,
    inspect: bool,
    grace: float,
    timeout: float | None,
    bind_to: str,
    ssh: str,
    remote_python: str,
    socket: str | None,
    program: tuple[str, ...],
) -> None:
    """Start the ranks of a job, here or on other hosts.

    They use the running daemon, or else a private one. A rank that fails ends the job, with its status.
    Inside a Slurm allocation, they go to its nodes.
    """
    open_closed_streams()
    if math.isnan(grace + (timeout or 0)):
        raise click.UsageError("--grace and --timeout take a number of seconds.")
    _exclude({"--hosts": hosts}, {"--hostfile": hostfile})
    _exclude(
        {"--nodes": nodes, "--config": config}, {"--hosts": hosts, "--hostfile": hostfile, "--socket": socket}
    )
    listed = _listed_hosts(hosts, hostfile)
    allocated = [] if listed or nodes or config else _allocated_hosts()
    if size is None and ppn is None and not (listed or allocated or nodes):
        raise click.UsageError("Say how many ranks to start, with -n.")
    try:
        programs = split_programs(size, program)
        size = size and sum(each.size or 0 for each in programs)
        if allocated and size:
            allocated = slurm.share_out(allocated, size)
        here = [Host(f"node{n}") for n in range(nodes or 1)]
        placed = place_ranks(listed or allocated or here, size, ppn)
        ssh_command = shlex.split(ssh)
    except ValueError as error:
        raise click.UsageError(plain(error)) from None
    if allocated:
        ranks = {Host(name, len(own)): [own] for name, own in placed.items()}
    else:
        ranks = _by_site(listed, placed) if listed else {HERE: list(placed.values())}
    private = None
    if nodes or config or (list(ranks) == [HERE] and not daemon_answers(socket)):
        private = plan_private(nodes or 1, config)
    variables = _variables(exports) | (
        {b"FABRIC_SOCKET": os.fsencode(os.path.abspath(socket))} if socket else {}
    )
    if allocated:
        variables = slurm.variables_for_ranks() | variables
    sites = [
        Site(
            host.name,
            slurm.agent_command(host, remote_python)
            if allocated
            else agent_command(host, ssh_command, remote_python),
            Prepare(variables, os.getcwdb(), private, host != HERE and not allocated, mpi4py),
            own,
        )
        for host, own in ranks.items()
    ]
    bind = bind_to == "core"
    job = Job(programs=programs, tagged=tag_output, grace=grace, inspect=inspect, timeout=timeout, bind=bind)
    try:
        outcome = asyncio.run(Launcher(sites, job).run())
    finally:
        if private is not None:
            shutil.rmtree(private.folder, ignore_errors=True)  # in case the agent was killed
    for report in outcome.reports:
        from fabricctl.status_view import render

        console().print("", render(report))
    if outcome.reason:
        click.echo(f"fabricctl: {plain(outcome.reason)}", err=True)
    sys.exit(outcome.status)


def _exclude(these: dict[str, object], those: dict[str, object]) -> None:
    for one, other in itertools.product(these, those):
        if these[one] is not None and those[other] is not None:
            raise click.UsageError(f"{one} and {other} cannot be used together.")


def _listed_hosts(hosts: str | None, hostfile: str | None) -> list[Host]:
    try:
        if hostfile is not None:
            return parse_hostfile(read_text(hostfile, MAX_HOSTFILE))
        return [] if hosts is None else parse_hosts(hosts)
    except ValueError as error:
        raise click.UsageError(plain(f"{hostfile or '--hosts'}: {error}")) from None


def _allocated_hosts() -> list[Host]:
    try:
        hosts = slurm.allocation()
    except ValueError as error:
        raise click.UsageError(plain(error)) from None
    if hosts and not shutil.which("srun"):
        click.echo(
            "fabricctl: no `srun` is on the path, so all ranks run here, not on Slurm's nodes", err=True
        )
        return []
    return hosts


def _by_site(listed: list[Host], placed: dict[str, list[int]]) -> dict[Host, list[list[int]]]:
    """The ranks of each host, rank 0's host first. This machine is one host, by however many names."""
    ports = {host.name: host.port for host in listed if host.port}
    sites: dict[Host, list[int]] = {}
    for name, ranks in placed.items():
        host = Host(name, port=ports.get(name))
        sites.setdefault(HERE if is_here(host) else host, []).extend(ranks)
    return {host: [sorted(ranks)] for host, ranks in sites.items()}


def _variables(exports: tuple[str, ...]) -> dict[bytes, bytes]:
    variables = {}
    for export in exports:
        name, equals, value = os.fsencode(export).partition(b"=")
        if not name or not (equals or name in os.environb):
            raise click.UsageError(plain(f"-x {export}: no such variable is set here. Use -x NAME=VALUE."))
        variables[name] = value if equals else os.environb[name]
    return variables
