"""`fabricctl completion SHELL`."""

import click
from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

SHELLS: dict[str, type[ShellComplete]] = {"bash": BashComplete, "fish": FishComplete, "zsh": ZshComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    For example, put this in ~/.bashrc: eval "$(fabricctl completion bash)"
    """
    click.echo(SHELLS[shell](ctx.find_root().command, {}, "fabricctl", "_FABRICCTL_COMPLETE").source())
