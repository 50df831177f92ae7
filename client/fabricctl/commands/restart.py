"""`fabricctl restart`."""

import click

from fabricctl.common import ask, json_option, plain, print_json, socket_option

TIMEOUT = 150.0  # seconds; the daemon allows a minute to check the new code, and then has to load it again


@click.command()
@click.option("--force", is_flag=True, help="Restart even if a peer would be cut off, or tire of the pause.")
@json_option
@socket_option
def command(force: bool, as_json: bool, socket: str | None) -> None:
    """Load new code and config, while clients carry on.

    The daemon first checks what is installed. If it refuses, nothing changes and the exit status is 1.
    """
    answer = ask("restart", socket, force=force, timeout=TIMEOUT)
    if as_json:
        print_json(answer)
        return
    release = " -> ".join(dict.fromkeys((answer["previous_version"], answer["version"])))
    kept = f"{answer['endpoints']} endpoint{'s' * (answer['endpoints'] != 1)}"
    click.echo(plain(f"Restarted {answer['node']} ({release}) in {answer['seconds']:.2f} s, keeping {kept}."))
    if late := answer["late_peers"]:
        click.echo(plain(f"Not fully joined yet: {', '.join(late)}. See `fabricctl status`."), err=True)
