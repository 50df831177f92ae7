"""`fabricctl doctor`."""

import sys

import click
from rich.text import Text

from fabricctl import common
from fabricctl.common import NO_DAEMON, PROBLEM, NoDaemon, ask, console, plain
from fabricctl.diagnosis import Finding, diagnose, this_install, this_user

STYLES = {"problem": "bold red", "advice": "yellow"}


@click.command()
@common.json_option
@common.socket_option
def command(as_json: bool, socket: str | None) -> None:
    """Find what in this machine's set-up will hurt.

    Each finding comes with its fix. Exits with 1 for a problem, and 0 if there is only advice.
    """
    install = this_install()
    try:
        findings = diagnose(ask("examine", socket), install)
        status = PROBLEM if any(finding.level == "problem" for finding in findings) else 0
    except NoDaemon as absence:
        fix = "`systemctl status fabricd` says why the system's daemon is not running"
        findings = [Finding("problem", "daemon", absence.message, fix), *this_user(install)]
        status = NO_DAEMON
    if as_json:
        common.print_json({"schema": 1, "findings": [finding._asdict() for finding in findings]})
    else:
        _show(findings)
    sys.exit(status)


def _show(findings: list[Finding]) -> None:
    screen = console()
    for finding in findings:
        heading = (f"{finding.level:<8}", STYLES[finding.level])
        screen.print(
            Text.assemble(heading, (f"{finding.check}: ", "bold"), plain(finding.text)), soft_wrap=True
        )
        screen.print(Text.assemble(("    fix ", "dim"), plain(finding.fix)), soft_wrap=True)
    if not any(finding.level == "problem" for finding in findings):
        screen.print(Text("No problem found.", "green"))
