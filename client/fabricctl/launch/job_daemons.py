"""Runs the private daemons of one job, as children that end with it."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tomllib

from fabric_core.config import parse_config
from fabricctl.launch.children import Child, Children
from fabricctl.launch.messages import Private
from nodefabric._daemon import private
from nodefabric._daemon.private import PrivateDaemon

STOP_TIME = 5.0


def _daemons_of(plan: Private) -> list[PrivateDaemon]:
    return [PrivateDaemon(f"node{n}", plan.folder, f"node{n}") for n in range(plan.count)]


def check_settings(plan: Private) -> None:
    """Raise `ValueError` if a daemon would refuse the user's settings."""
    made_up_ports = itertools.count(1).__next__
    parse_config(private.configs(_daemons_of(plan), tomllib.loads(plan.settings), made_up_ports)[0])


class JobDaemons:
    def __init__(self, plan: Private, children: Children) -> None:
        self.daemons = _daemons_of(plan)
        self.processes: dict[PrivateDaemon, Child] = {}
        self._plan = plan
        self._children = children
        self._held = contextlib.ExitStack()  # the folder and the ports

    async def start(self) -> None:
        """Returns once every daemon answers, with all its links up. Raises `DaemonFailed`."""
        os.mkdir(self._plan.folder, 0o700)
        self._held.callback(shutil.rmtree, self._plan.folder, ignore_errors=True)
        private.configure(self.daemons, tomllib.loads(self._plan.settings), self._held)
        # If systemd runs this job, a daemon must not tell it that the job's service is ready or stopping.
        env = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        for daemon in self.daemons:
            with open(daemon.log, "wb") as log:
                self.processes[daemon] = self._children.start(
                    daemon.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
                )
        for pause in private.pauses_until_ready(
            self.daemons, lambda each: self.processes[each].exited.done()
        ):
            await asyncio.sleep(pause)

    async def stop(self) -> None:
        for child in self.processes.values():
            child.signal(signal.SIGTERM)
            child.signal(signal.SIGCONT)
        if self.processes:
            await asyncio.wait([child.exited for child in self.processes.values()], timeout=STOP_TIME)
        self._held.close()
