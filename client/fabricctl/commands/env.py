"""`fabricctl env`."""

import os
import shlex

import click

from fabricctl import provider
from fabricctl.common import Failure, socket_option


@click.command()
@socket_option
def command(socket: str | None) -> None:
    """Print the variables that make MPICH and Open MPI use the fabric, or fail.

    Use it as `eval "$(fabricctl env)"`. It needs no daemon.
    """
    variables = provider.VARIABLES | ({"FABRIC_SOCKET": os.path.abspath(socket)} if socket else {})
    for name, value in variables.items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))
    # They are printed even so: `eval` ignores our status, and the job must not use another transport.
    if trouble := provider.trouble():
        raise Failure(trouble)
