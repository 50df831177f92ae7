"""`fabricctl rail drain NAME` and `fabricctl rail resume NAME`."""

import click

from fabricctl.common import ask, completer, json_option, plain, print_json, socket_option

rail_argument = click.argument("name", shell_complete=completer("rails", "name"))


@click.group()
def command() -> None:
    """Take a rail out of use, and back."""


@command.command()
@rail_argument
@json_option
@socket_option
def drain(name: str, as_json: bool, socket: str | None) -> None:
    """Move traffic off the rail, at both ends.

    Its links stay up, and still carry what has no other way.
    """
    answer = ask("drain", socket, rail=plain(name), on=True)
    if as_json:
        print_json(answer)
        return
    click.echo(f"Rail {name} is drained. `fabricctl rail resume {name}` puts it back.")
    if peers := answer["dependent_peers"]:
        warning = f"Warning: it still carries the traffic of {', '.join(peers)}, for want of another rail."
        click.echo(plain(warning), err=True)


@command.command()
@rail_argument
@json_option
@socket_option
def resume(name: str, as_json: bool, socket: str | None) -> None:
    """Put a drained rail back in use."""
    answer = ask("drain", socket, rail=plain(name), on=False)
    if as_json:
        print_json(answer)
    elif failure := answer.get("failure"):
        click.echo(plain(f"Rail {name} is resumed, but it is down: {failure}"))
    else:
        click.echo(f"Rail {name} is in use.")
