"""The `fabricctl` command group."""

import importlib
import pkgutil

import click

from fabric_core.release import VERSION
from fabricctl import commands


class LazyGroup(click.Group):
    """Imports only the module of the command that runs, which keeps start-up fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        if cmd_name in names:
            module = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}")
            command: click.Command = module.command
            command.name = cmd_name
            return command
        if not ctx.resilient_parsing:
            import difflib

            for nearest in difflib.get_close_matches(cmd_name, names, n=1):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {nearest!r}?")
        return None


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def main() -> None:
    """Inspect the fabric, and start jobs on it.

    Exit status: 0 healthy, 1 a problem found, 2 usage, 3 no daemon answers.
    """
