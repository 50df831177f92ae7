"""Whether a job gets the running daemon, or private ones."""

import itertools
import os
import secrets

import click

from fabric_core.config import parse_config
from fabric_core.limits import MAX_CONFIG
from fabricctl.common import NoDaemon, ask, plain, read_text
from fabricctl.daemons import job_folder_prefix
from fabricctl.launch.messages import Private


def daemon_answers(socket: str | None) -> bool:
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
    folder = job_folder_prefix() + secrets.token_hex(6)
    if config is None:
        return Private(folder, count, "")
    from fabricctl.launch.private import configs

    try:
        plan = Private(folder, count, read_text(config, MAX_CONFIG))
        parse_config(configs(plan, itertools.count(1).__next__)["node0"])
    except ValueError as error:
        raise click.UsageError(plain(f"{config}: {error}")) from None
    return plan
