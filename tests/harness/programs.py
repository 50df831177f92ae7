"""Client programs in processes of their own, for tests that stop, kill or fork them."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """\
import os, signal, sys, time
import nodefabric
def say(*words): print(*words, flush=True)
def hang(): time.sleep(600)
"""


class Program(subprocess.Popen):
    """Runs `code` with $FABRIC_SOCKET at `daemon`. It is killed when the `with` block ends."""

    def __init__(self, daemon, code, prefix=(), **env):
        super().__init__(
            [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
            env=os.environ | {"FABRIC_SOCKET": daemon.socket, "PYTHONFAULTHANDLER": "1"} | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def says(self):
        return self.stdout.readline().strip()

    def go_on(self):
        """Past its next `input()`."""
        print(file=self.stdin, flush=True)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


def as_user(uid):
    """The one capability lets it read this Python and checkout, which may be in root's home."""
    reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading]
