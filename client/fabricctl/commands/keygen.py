"""`fabricctl keygen FILE`."""

import os
import secrets

import click

from fabricctl.common import Failure, plain


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False))
def command(file: str) -> None:
    """Write a new cluster key to FILE, making its folder if need be."""
    try:
        # The daemon's user must be able to enter the folder, so only the file's own mode guards the key.
        os.makedirs(os.path.dirname(file) or ".", exist_ok=True)
    except OSError as error:
        raise Failure(f"cannot make the folder of {file}: {error.strerror}") from None
    try:
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as key:
            key.write(secrets.token_hex(32) + "\n")
    except FileExistsError:
        raise Failure(f"{file} exists, and a key is never overwritten. Move it away first.") from None
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    click.echo(f"Wrote {plain(file)}. Copy it to every node, and name it as key_file in the config.")
