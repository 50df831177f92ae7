"""Decides whether a job gets the running daemon, or private ones."""

import os
import secrets

import click

from fabric_core.limits import MAX_CONFIG
from fabricctl.common import NoDaemon, ask, plain, read_text
from fabricctl.daemons import job_folder_prefix
from fabricctl.launch.messages import Private


def daemon_answers(socket: str | None) -> bool:
    """Whether the job can use a running daemon. Raises `NoDaemon` if `--socket` names one that is absent."""
    try:
        ask("status", socket)
    except NoDaemon:
        if socket is not None:
            raise
        if named := os.environ.get("FABRIC_SOCKET"):
            click.echo(
                f"fabricctl: no daemon answers at {plain(named)}, so the job gets a private one", err=True
            )
        return False
    return True


def plan_private(count: int, config: str | None) -> Private:
    """A plan for `count` private daemons. A mistake in the file `config` is a usage error."""
    folder = job_folder_prefix() + secrets.token_hex(6)
    if config is None:
        return Private(folder, count, "")
    from fabricctl.launch.job_daemons import check_settings

    try:
        plan = Private(folder, count, read_text(config, MAX_CONFIG))
        check_settings(plan)
    except ValueError as error:
        raise click.UsageError(plain(f"{config}: {error}")) from None
    return plan
