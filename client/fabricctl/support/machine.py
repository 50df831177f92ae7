"""Describes this machine: its software, NICs, routes and RDMA devices, and the service's journal."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Final

import psutil

from fabric_core.release import VERSION

TIMEOUT: Final = 10.0  # for each program
# Each source is a command to run or, since a container may lack the commands, a pattern of files to read.
SOURCES: Final = {
    "system.txt": ["/etc/os-release", "lscpu", "/proc/meminfo"],
    "nics.txt": ["ip -details -statistics address", "/proc/net/dev"],
    "routes.txt": [
        "ip -4 rule",
        "ip -4 route show table all",
        "ip -6 rule",
        "ip -6 route show table all",
        "/proc/net/*route",
        "/proc/sys/net/ipv4/conf/*/rp_filter",
        "/proc/sys/net/ipv4/conf/*/arp_*",
    ],
    "rdma.txt": [
        "rdma link",
        "ibv_devinfo -v",
        "/sys/class/infiniband/*/fw_ver",
        "/sys/class/infiniband/*/device/uevent",
        "/sys/class/infiniband/*/ports/*/state",
        "/sys/class/infiniband/*/ports/*/rate",
        "ls -l /dev/infiniband",
    ],
}
JOURNAL: Final = "journalctl --no-pager --quiet --output=short-iso-precise --lines=2000"


def versions() -> dict[str, Any]:
    packages = {}
    for requirement in importlib.metadata.requires("nodefabric") or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "nodefabric": VERSION,
        "python": sys.version,
        "platform": platform.platform(),
        "packages": packages,
    }


def nics() -> dict[str, Any]:
    try:
        addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    except OSError as error:  # an emulator or a sandbox may lack the ioctls
        return {"error": str(error)}
    return {
        name: {
            "up": facts.isup,
            "mtu": facts.mtu,
            "speed": facts.speed,
            "addresses": [[each.address, each.netmask] for each in addresses.get(name, ())],
        }
        for name, facts in states.items()
    }


def describe() -> dict[str, str]:
    """The text of each of the `SOURCES`, by its file's name in the bundle."""
    return {
        name: "\n".join(f"$ {each}\n{_read(each) if each[0] == '/' else _run(each)}" for each in group)
        for name, group in SOURCES.items()
    }


def journal() -> str:
    return "".join(_run(f"{JOURNAL} {option}=fabricd") for option in ("--unit", "--user-unit"))


def _read(pattern: str) -> str:
    parts = []
    for path in sorted(Path("/").glob(pattern[1:])):
        try:
            parts.append(f"{path}: {path.read_text(errors='replace')}")
        except OSError as error:
            parts.append(f"{path}: {error.strerror}\n")
    return "".join(parts)


def _run(command: str) -> str:
    name, *arguments = shlex.split(command)
    if not (program := shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")):
        return f"{name} is not installed\n"
    try:
        done = subprocess.run([program, *arguments], input=b"", capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{error}\n"
    return (done.stdout + done.stderr).decode(errors="replace")
