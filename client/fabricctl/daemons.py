"""Finds the daemons on this machine that may carry the user's jobs, private ones too."""

import contextlib
import glob
import os
import tempfile

from fabricctl.common import Failure
from nodefabric._daemon.control import find_socket, is_served, named_socket
from nodefabric._daemon.on_demand import FOLDER_PREFIX, STEM, runtime_folder, usable_folder


def job_folder_prefix() -> str:
    """The start of the path of each folder that `run` and `exec` make for a job's private daemons."""
    return os.path.join(usable_folder(tempfile.gettempdir()), "fabric-")


def private_sockets(socket: str | None) -> list[str]:
    """The sockets of the user's running private daemons, or none if the user has named a daemon."""
    if named_socket(socket):
        return []
    found = glob.glob(f"{glob.escape(job_folder_prefix())}*/node0.sock")
    found += glob.glob(f"{glob.escape(runtime_folder())}/{FOLDER_PREFIX}*/{STEM}.sock")
    return sorted(path for path in found if _is_ours(os.path.dirname(path)) and is_served(path))


def socket_with_jobs(socket: str | None) -> str | None:
    """`socket`, or the user's private daemon if no other daemon runs."""
    private = private_sockets(socket)
    if not private or is_served(find_socket()):
        return socket
    if len(private) > 1:
        raise Failure(
            f"you have {len(private)} private daemons. Name one with --socket: `fabricctl jobs` lists them"
        )
    return private[0]


def _is_ours(folder: str) -> bool:
    """Whether this user owns the folder. Anyone can make one with a fitting name under /tmp."""
    with contextlib.suppress(OSError):
        return os.lstat(folder).st_uid == os.geteuid()
    return False
