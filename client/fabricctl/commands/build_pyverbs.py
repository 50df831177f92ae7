"""`fabricctl build-pyverbs [SOURCE]`."""

import sysconfig
from pathlib import Path

import click

from fabricctl import pyverbs_build
from fabricctl.common import Failure, plain


@click.command()
@click.argument("source", default=pyverbs_build.RELEASE)
@click.option(
    "--target",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="The folder to install into. Default: this Python's site-packages.",
)
def command(source: str, target: Path | None) -> None:
    """Build pyverbs for this Python, from rdma-core's source.

    SOURCE is a folder, a tarball or a tarball's URL; the default is release 59.0 on GitHub. pyverbs gets its
    own libibverbs and providers, and the system's are left alone.
    """
    target = target or Path(sysconfig.get_path("platlib"))
    try:
        pyverbs_build.install(source, target, lambda step: click.echo(plain(step), err=True))
    except OSError as error:
        raise Failure(f"cannot install pyverbs in {target}: {error}") from None
    click.echo(f"Installed {plain(target / 'pyverbs')}. A running daemon needs `fabricctl restart`.")
