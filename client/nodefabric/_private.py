"""The daemon of programs that need only this machine, when none has been set up.

A user's programs share one, so that ranks which start apart still meet. Each holds a shared lock on its
folder until it exits, and `_supervisor.py` stops the daemon once it can take that lock itself.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket as sockets
import stat
import sys
import time
import zlib

from fabric_core.addresses import is_name
from nodefabric._control import SocketPath, find_socket, is_served, named_socket, needing_fds
from nodefabric._errors import DaemonUnavailable
from nodefabric._place import needs_other_nodes

FOLDER_PREFIX = "fabricd-private-"
START_TIME = 60.0
LOOPBACK = "127.0.0.1"
# A batch system kills all that a job started, so jobs that share a machine must not share a daemon.
BATCH_JOBS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "SGE_TASK_ID")

_leases: dict[str, int] = {}  # by folder


def find_or_start_daemon(socket: SocketPath = None) -> SocketPath:
    """`socket`, unless none is named, no daemon runs, and a private one will do."""
    with needing_fds():
        if named_socket(socket) or is_served(find_socket()) or needs_other_nodes():
            return socket
    path = private_socket()
    folder = os.path.dirname(path)
    try:
        with needing_fds():
            _lease(folder)
            with open(f"{folder}/starting", "w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                try:
                    if not is_served(path):
                        _start(folder, path)
                finally:
                    fcntl.flock(turn, fcntl.LOCK_UN)  # another thread may have forked meanwhile
    except OSError as error:
        raise DaemonUnavailable(
            f"no daemon runs, and a private one cannot start in {folder}: {error.strerror or error}. "
            "Start `fabricd`, or name its socket in $FABRIC_SOCKET"
        ) from None
    return path


def private_socket() -> str:
    """Where that daemon is while it runs."""
    batch = [os.environ[name] for name in BATCH_JOBS if name in os.environ]
    suffix = f"-{zlib.crc32(ascii(batch).encode()):08x}" if batch else ""
    return f"{runtime_folder()}/{FOLDER_PREFIX}{os.geteuid()}{suffix}/fabricd.sock"


def runtime_folder() -> str:
    return usable_folder(os.environ.get("XDG_RUNTIME_DIR", ""))


def usable_folder(folder: str) -> str:
    """`folder`, or else /tmp: one that we may write, that a config can name, and with room for a socket."""
    fits = os.path.isabs(folder) and folder.isprintable() and len(folder.encode()) <= 56
    return folder if fits and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK) else "/tmp"


def _lease(folder: str) -> None:
    """While a daemon is stopping, this waits. Its supervisor then removes the folder, and we make another."""
    while not _holds(folder):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            lease = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            undo.callback(os.close, lease)
            found = os.fstat(lease)
            if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise PermissionError("it is not private to this user")
            fcntl.flock(lease, fcntl.LOCK_SH)
            _leases[folder] = fcntl.fcntl(lease, fcntl.F_DUPFD_CLOEXEC, 3)  # stdin may be closed


def _holds(folder: str) -> bool:
    with contextlib.suppress(KeyError, OSError):
        return os.path.samestat(os.fstat(_leases[folder]), os.lstat(folder))
    return False


def _start(folder: str, path: str) -> None:
    import subprocess

    supervisor = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "_supervisor.py")]
    daemon = [sys.executable, "-P", "-m", "fabricd", "--config", f"{folder}/fabricd.toml"]
    env = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    with sockets.socket() as holder, open(f"{folder}/fabricd.log", "w+", errors="replace") as log:
        # Bound but never listening, the port is given to nobody else, yet the daemon may bind it too.
        holder.setsockopt(sockets.SOL_SOCKET, sockets.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        _configure(folder, path, holder.getsockname()[1])
        with subprocess.Popen(
            [*supervisor, folder, *daemon],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # which ends when the daemon does
            stderr=log,
            env=env,
            start_new_session=True,
        ) as detaching:
            assert detaching.stdout is not None
            ended, deadline = select.poll(), time.monotonic() + START_TIME
            ended.register(detaching.stdout, select.POLLIN)
            while not is_served(path):
                if ended.poll(10) or time.monotonic() > deadline:
                    log.seek(0)
                    raise OSError(log.read().rstrip().rpartition("\n")[2] or "it does not answer")


def _configure(folder: str, path: str, port: int) -> None:
    """A key and a port of its own keep it apart from any daemon that is started later."""
    import tomli_w

    host = os.uname().nodename.partition(".")[0]
    config = {
        "node": host if is_name(host) else "localhost",
        "socket": path,
        "key_file": f"{folder}/key",
        "rail": [{"name": "lo", "address": LOOPBACK, "port": port}],
    }
    for name, text in (("key", os.urandom(32).hex()), ("fabricd.toml", tomli_w.dumps(config))):
        with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text.encode())
