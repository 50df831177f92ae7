"""`fabricctl env`."""

import os
import shlex

import click

from fabricctl import provider
from fabricctl.common import Failure, plain, socket_option
from fabricctl.launch import slurm


@click.command()
@socket_option
def command(socket: str | None) -> None:
    """Print the variables that make MPICH, Open MPI and Intel MPI use the fabric, or fail.

    Use it as `eval "$(fabricctl env)"`. It needs no daemon.
    """
    for name, value in (provider.for_any_launcher(socket) | slurm.variables()).items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))
    # The variables are printed even if the provider is unusable. `eval` ignores our exit status, and the job
    # must then fail and not use another transport.
    if trouble := provider.trouble():
        raise Failure(trouble)
    # Only a warning, since the job may use another library.
    if trouble := provider.trouble_with_command(["mpiexec"]):
        click.echo(f"fabricctl: {plain(trouble)}", err=True)
