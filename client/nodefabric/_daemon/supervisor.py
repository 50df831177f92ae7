"""`supervisor.py FOLDER COMMAND...`: runs a private daemon until no process holds a lock on its folder.

The kernel drops a lock however its holder ends. This runs by its path, so that it imports no package.
"""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

STOP_TIME = 5.0
USUAL_LIMITS = {resource.RLIMIT_STACK: 8 << 20, resource.RLIMIT_CORE: 0}  # a core would hold others' messages


def shed_settings() -> None:
    """Those of the program that happened to need the daemon first."""
    for kind in {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}:
        hard = resource.getrlimit(kind)[1]
        soft = USUAL_LIMITS.get(kind, hard)
        resource.setrlimit(kind, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))
    with contextlib.suppress(OSError):  # a sandbox may refuse this
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def main(folder: str, *command: str) -> None:
    shed_settings()
    lease = os.open(folder, os.O_RDONLY)
    if os.fork():  # the program that asked for the daemon must have no child to wait for, or to kill
        return
    mark = Path(folder, "supervisor")
    mark.write_text(str(os.getpid()))
    daemon = subprocess.Popen(command)
    os.dup2(2, 1)  # that program watches this pipe for the daemon's end
    threading.Thread(target=daemon.wait, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: daemon.terminate())
    fcntl.flock(lease, fcntl.LOCK_EX)
    daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(STOP_TIME)
    daemon.kill()
    with contextlib.suppress(OSError):
        if mark.read_text() == str(os.getpid()):  # or else ours died, and another daemon has the folder now
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
