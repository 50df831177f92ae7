"""The private daemon that starts on demand, for programs on a machine where no daemon is set up.

A user's programs share one such daemon, so that ranks which are started separately still find each other.
Each program holds a lease, which is a shared lock on the daemon's folder, until it exits. `supervisor.py`
stops the daemon once it can lock the folder exclusively.

The daemon must not depend on the program that happened to start it, so it drops that program's variables,
soft limits and CPU binding. It cannot leave a batch job, a cgroup or a hard limit, so programs that differ in
those get separate daemons.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import resource
import select
import stat
import sys
import time
import zlib

from fabric_core.addresses import is_name
from nodefabric._daemon.control import is_served, needing_fds
from nodefabric._errors import DaemonUnavailable

FOLDER_PREFIX = "fabricd-private-"
STEM = "fabricd"  # of the names of its socket, config and log
# A batch system kills all that a job started, so jobs that share a machine must not share a daemon.
BATCH_JOBS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "SGE_TASK_ID")
# A process cannot raise its hard limits, and a limit below these values could kill or starve a daemon.
SAFE_LIMITS = dict.fromkeys(
    (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE), sys.maxsize
) | {resource.RLIMIT_NOFILE: 4096}
# The daemon inherits only the variables by which Python finds its own libraries and nodefabric.
SEARCH_PATHS = (
    "HOME",
    "LD_LIBRARY_PATH",
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
)
SWITCHES = ("PYTHONDONTWRITEBYTECODE", "PYTHONNOUSERSITE")

_leases: dict[str, int] = {}  # the descriptor that holds the lock, for each folder


def start_private_daemon() -> str:
    """Start the daemon unless it runs already, and return its socket. It runs until this process exits."""
    path = private_socket()
    folder = os.path.dirname(path)
    try:
        with needing_fds():
            _lease(folder)
            with open(f"{folder}/starting", "w") as starting:
                fcntl.flock(starting, fcntl.LOCK_EX)
                try:
                    if not is_served(path):
                        _start(folder)
                finally:
                    # Closing would not unlock it if another thread has forked meanwhile.
                    fcntl.flock(starting, fcntl.LOCK_UN)
    except OSError as error:
        raise DaemonUnavailable(
            f"no daemon runs, and a private one cannot start in {folder}: {error.strerror or error}. "
            "Start `fabricd`, or name its socket in $FABRIC_SOCKET"
        ) from None
    return path


def private_socket() -> str:
    """The daemon's socket. Its folder's name has a hash of whatever confines this process."""
    batch = [os.environ[name] for name in BATCH_JOBS if name in os.environ]
    bounds = (batch or _confining_cgroups()) + _tight_limits()  # a batch job's tasks may each have a cgroup
    suffix = f"-{zlib.crc32(ascii(bounds).encode()):08x}" if bounds else ""
    return f"{runtime_folder()}/{FOLDER_PREFIX}{os.geteuid()}{suffix}/{STEM}.sock"


def _tight_limits() -> list[str]:
    hard = {kind: resource.getrlimit(kind)[1] for kind in SAFE_LIMITS}
    return [f"{kind}={most}" for kind, most in hard.items() if 0 <= most < SAFE_LIMITS[kind]]


def _confining_cgroups() -> list[str]:
    """This process's cgroups. A daemon that it starts would be limited, frozen and killed with them.

    The cgroups of a user's logins and terminals are left out, so that ranks which are started by hand in
    several terminals share a daemon.
    """
    paths = {line.split(":", 2)[2] for line in _text("/proc/self/cgroup").splitlines()}
    return sorted(path for path in paths if path != "/" and not _is_login(path))


def _is_login(cgroup: str) -> bool:
    unlimited = _text(f"/sys/fs/cgroup{cgroup}/memory.max") in ("", "max\n")
    return unlimited and bool(re.fullmatch(r"/user\.slice(/.*\.(slice|scope))?", cgroup))


def _text(path: str) -> str:
    with contextlib.suppress(FileNotFoundError, PermissionError), open(path, errors="replace") as file:
        return file.read()
    return ""


def runtime_folder() -> str:
    return usable_folder(os.environ.get("XDG_RUNTIME_DIR", ""))


def usable_folder(folder: str) -> str:
    """The first of `folder`, /tmp, $TMPDIR, /var/tmp and /dev/shm that can hold a daemon's files.

    /tmp comes before $TMPDIR so that programs with different values of $TMPDIR choose the same folder.
    """
    folders = folder, "/tmp", os.environ.get("TMPDIR", ""), "/var/tmp", "/dev/shm"
    return next(filter(_is_usable, folders), "/tmp")


def _is_usable(folder: str) -> bool:
    """Whether the folder is writable, can be named in a TOML file, and is short enough for a socket path."""
    fits = os.path.isabs(folder) and folder.isprintable() and len(folder.encode()) <= 56
    return fits and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _lease(folder: str) -> None:
    """Make the folder if it is missing, and take a shared lock on it for the life of this process.

    If a daemon is just stopping, its supervisor holds the lock and then removes the folder, so the loop makes
    a new one.
    """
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
            # Not 0, 1 or 2, which a program that has closed its standard streams may reopen.
            _leases[folder] = fcntl.fcntl(lease, fcntl.F_DUPFD_CLOEXEC, 3)


def _holds(folder: str) -> bool:
    """Whether this process has a lease on the folder that is at this path now."""
    with contextlib.suppress(KeyError, OSError):
        return os.path.samestat(os.fstat(_leases[folder]), os.lstat(folder))
    return False


def _start(folder: str) -> None:
    # Imported here, since most programs find a daemon running.
    import subprocess

    from nodefabric._daemon import private

    host = os.uname().nodename.partition(".")[0]
    daemon = private.PrivateDaemon(host if is_name(host) else "localhost", folder, STEM)
    supervisor = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "supervisor.py")]
    with contextlib.ExitStack() as ports, open(daemon.log, "wb") as log:
        private.configure([daemon], {}, ports)
        with subprocess.Popen(
            [*supervisor, folder, *daemon.command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # the daemon is not our child, so only this pipe's end shows its exit
            stderr=log,
            env=_environment(),
            cwd="/",
            umask=0o077,
            start_new_session=True,
        ) as detaching:
            assert detaching.stdout is not None
            ended = select.poll()
            ended.register(detaching.stdout, select.POLLIN)
            try:
                for pause in private.pauses_until_ready([daemon], lambda _: bool(ended.poll(0))):
                    time.sleep(pause)
            except private.DaemonFailed as failure:
                raise OSError(failure.last_log_line or "it does not answer") from None


def _environment() -> dict[str, str]:
    env = {name: os.environ[name] for name in SWITCHES if name in os.environ}
    # Made absolute, since the daemon runs in another folder.
    for name in filter(os.environ.get, SEARCH_PATHS):
        env[name] = os.pathsep.join(map(os.path.abspath, os.environ[name].split(os.pathsep)))
    return env
