"""`supervisor.py FOLDER COMMAND...`: runs a private daemon until no process holds a lock on its folder.

The kernel drops a lock however its holder ends, so a killed program leaves no daemon behind. This file is run
by its path, so that it starts without importing nodefabric.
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
# A core dump would hold the messages of other programs.
USUAL_LIMITS = {resource.RLIMIT_STACK: 8 << 20, resource.RLIMIT_CORE: 0}


def shed_settings() -> None:
    """Drop the soft limits, CPU binding and signal mask of the program that started the daemon."""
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
    if os.fork():  # detach, so that the program which started us has no child to wait for or to kill
        return
    mark = Path(folder, "supervisor")
    mark.write_text(str(os.getpid()))
    daemon = subprocess.Popen(command)
    # Leave stdout's pipe to the daemon alone: its end tells the program that the daemon has exited.
    os.dup2(2, 1)
    threading.Thread(target=daemon.wait, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: daemon.terminate())
    fcntl.flock(lease, fcntl.LOCK_EX)
    daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(STOP_TIME)
    daemon.kill()
    with contextlib.suppress(OSError):
        if mark.read_text() == str(os.getpid()):  # if our daemon died, a newer supervisor may own the folder
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
