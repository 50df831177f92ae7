"""`fabricctl support-bundle FILE`."""

import contextlib
import io
import json
import os
import tarfile
import time
from typing import Any, Final

import click
import psutil

from fabric_core.limits import MAX_CONFIG
from fabricctl.common import Failure, ask, plain, read_text, socket_option
from fabricctl.diagnosis import diagnose, this_install, this_user
from fabricctl.status_view import problems
from fabricctl.support import machine
from fabricctl.support.secrecy import Redactor

FOLDER: Final = "nodefabric-support"
SYSTEM_CONFIG: Final = "/etc/fabricd/fabricd.toml"


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False))
@click.option("--config", type=click.Path(readable=False), help="The daemon's config, if it cannot be found.")
@socket_option
def command(file: str, config: str | None, socket: str | None) -> None:
    """Write what a bug report needs to FILE, a .tar.gz.

    It has the config, versions, NICs, routes, RDMA devices, `status`, `doctor` and recent logs, and no key.
    It needs no daemon.
    """
    if os.path.isfile(file) and os.path.getsize(file):
        raise Failure(f"{file} exists. Remove it, or choose another name")
    files, missing = _gather(config, socket)
    try:
        with (
            open(file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as out,
            tarfile.open(fileobj=out, mode="w:gz") as bundle,
        ):
            for name, text in sorted(files.items()):
                data = text.encode(errors="backslashreplace")
                member = tarfile.TarInfo(f"{FOLDER}/{name}")
                member.size, member.mtime = len(data), int(time.time())
                bundle.addfile(member, io.BytesIO(data))
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    for line in missing:
        click.echo(plain(f"Left out: {line}"), err=True)
    click.echo(f"Wrote {plain(file)}. It holds no key, but does name hosts, addresses and endpoints.")


def _gather(config: str | None, socket: str | None) -> tuple[dict[str, str], list[str]]:
    """The text of each file of the bundle, and a line for each thing that could not be gathered."""
    redactor, missing = Redactor(), []
    reports: dict[str, Any] = {"versions": machine.versions(), "nics": machine.nics()}
    files: dict[str, str] = {}
    logs = {"journal.txt": machine.journal()}

    def answer(op: str, what: str) -> dict[str, Any] | None:
        try:
            return ask(op, socket)
        except Failure as failure:
            missing.append(f"{what}: {failure.message}")
            return None

    install, facts = this_install(), None
    if status := answer("status", "all that the daemon knows"):
        redactor.fingerprints(status)
        reports["status"] = status | {"problems": problems(status)}
        if facts := answer("examine", "the daemon's limits"):
            redactor.fingerprints(facts["status"])
            redactor.key_files(key["path"] for key in (facts["key"], *facts["other_keys"]) if key)
            reports["daemon"] = {name: value for name, value in facts.items() if name != "status"}
        if own := answer("support", "the daemon's own log and the config in force"):
            reports["config-in-force"] = own["config"]
            reports["versions"]["verbs_libraries"] = own["verbs_libraries"]
            logs["log.txt"] = "".join(f"{plain(line)}\n" for line in own["log"])
    findings = diagnose(facts, install) if facts else this_user(install)
    reports["doctor"] = {"findings": [finding._asdict() for finding in findings]}
    if path := config or _config_of(status):
        try:
            files["config.toml"] = redactor.config(read_text(path, MAX_CONFIG))
        except ValueError as error:
            missing.append(f"{path}: {error}")
    files["missing.txt"] = "".join(f"{line}\n" for line in missing)
    files |= {f"{name}.json": json.dumps(report, indent=2) + "\n" for name, report in reports.items()}
    files = {name: redactor.clean(text) for name, text in files.items()}
    return files | {
        name: redactor.clean_log(text) for name, text in logs.items()
    } | machine.describe(), missing


def _config_of(status: dict[str, Any] | None) -> str | None:
    """The file on the daemon's command line, else the one that a daemon of ours or of root would read."""
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        if status:
            words = [part for word in psutil.Process(status["pid"]).cmdline() for part in word.split("=", 1)]
            path = words[words.index("--config") + 1]
            return path if os.path.isabs(path) else os.path.join(psutil.Process(status["pid"]).cwd(), path)
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return next(filter(os.path.exists, (f"{home}/fabricd/fabricd.toml", SYSTEM_CONFIG)), None)
