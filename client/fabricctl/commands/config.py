"""`fabricctl config check FILE`."""

import os
import sys

import click

from fabric_core.config import parse_config
from fabric_core.limits import MAX_CONFIG
from fabricctl.common import PROBLEM, Failure, json_option, plain, print_json, read_text


@click.group()
def command() -> None:
    """Work with the daemon's config."""


@command.command()
@click.argument("file", type=click.Path(readable=False))
@json_option
def check(file: str, as_json: bool) -> None:
    """Validate a config, as the daemon would read it."""
    try:
        config = parse_config(read_text(file, MAX_CONFIG))
    except ValueError as error:
        if not as_json:
            raise Failure(f"{file}: {error}") from None
        print_json({"file": file, "valid": False, "error": str(error)})
        sys.exit(PROBLEM)
    # One config serves a whole cluster, so a key file that this machine lacks is only worth a note.
    missing = [path for path in config.key_file or () if not os.path.exists(path)]
    notes = [f"the key_file {path} is not on this machine" for path in missing]
    rails = [rail.name for rail in config.rails]
    if as_json:
        print_json({"file": file, "valid": True, "rails": rails, "peers": list(config.peers), "notes": notes})
        return
    used = ", ".join(rails) or ("every usable NIC" if config.key_file else "loopback only")
    click.echo(plain(f"{file} is valid. Rails: {used}. Listed peers: {len(config.peers)}."))
    for note in notes:
        click.echo(plain(f"Note: {note}."))
