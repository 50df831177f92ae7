"""A machine on which no daemon is set up: it has a network, a /run and a /tmp of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from harness.ctl import ROOT, environment
from harness.daemons import PATIENCE, until


class BareMachine:
    def __init__(self, host, folder):
        self.folder = folder
        self.tmp = folder / "tmp"  # its /tmp, as seen from outside
        self._host = host
        self._started = contextlib.ExitStack()
        self.tmp.mkdir()
        host.run("mount", "-t", "tmpfs", "none", "/run")
        for kept in {ROOT, Path(sys.prefix), Path(sys.base_prefix), folder}:
            if kept.is_relative_to("/tmp"):
                (inside := self.tmp / kept.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                host.run("mount", "--rbind", kept, inside)
        host.run("mount", "--rbind", self.tmp, "/tmp")

    def start(self, *command, **env):
        env = environment(XDG_RUNTIME_DIR="", TMPDIR="/tmp", OMP_NUM_THREADS="1") | env
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*self._host.prefix, "env", f"--chdir={self.folder}", *map(str, command)]
        process = subprocess.Popen(command, env=env, text=True, errors="replace", **pipes)
        self._started.enter_context(process)
        self._started.callback(process.kill)
        return process

    def run(self, *command, **env):
        process = self.start(*command, **env)
        output = process.communicate(timeout=5 * PATIENCE)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def succeed(self, *command, **env):
        done = self.run(*command, **env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def processes(self):
        """All that runs on it."""
        network, found = os.readlink(f"/proc/{self._host.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self._host.pid and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return found

    def wait_until_clean(self):
        until(lambda: not self.processes() and not list(self.tmp.glob("fabric*")))

    def close(self):
        self._started.close()
        self.wait_until_clean()
