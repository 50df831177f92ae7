"""A real Slurm cluster in namespaces: a login node that has no fabricd, and two compute nodes that have.

The compute nodes are host1 and host2 to Slurm, and a and b to the fabric. Each machine has its own /run and
/dev/shm, and `installed` shows it this checkout's programs where a site has them.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from fabric_core.control import SYSTEM_SOCKET
from harness.ctl import ROOT, environment
from harness.daemons import until

HOSTS = {"host1": "a", "host2": "b", "login": "login"}
CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
StateSaveLocation={folder}
SlurmdSpoolDir=/run/slurmd
TmpFS=/run/scratch
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
Include {deployed}
KillOnBadExit=0
NodeName=host[1-2] Sockets=1 CoresPerSocket=3 ThreadsPerCore=1 CoreSpecCount=1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, testbed):
        self.testbed, self.folder = testbed, testbed.folder
        self.etc = self.folder / "slurm"
        self._started = []

    def boot(self):
        self.daemons = dict(zip(("host1", "host2"), self.testbed.start("a", "b"), strict=True))
        addresses = self.testbed.add_rail(*HOSTS.values()).addresses  # the fabric does not use this network
        names = "127.0.0.1 localhost\n" + "".join(
            f"{addresses[name]} {host}\n" for host, name in HOSTS.items()
        )
        self.etc.mkdir()
        conf = CONF.format(folder=self.folder, deployed=ROOT / "deploy/slurm/slurm.conf")
        (self.etc / "slurm.conf").write_text(conf)
        (self.etc / "fabricd-health").symlink_to("/bin/true")  # until a test installs the real one
        for host, name in HOSTS.items():
            self.testbed.name_hosts(name, names)
            self.testbed.host(name).sysctl("kernel.hostname", host)
            self.testbed.host(name).mount(self.etc, "/etc/slurm")
            self._shell(host, "mount -t tmpfs tmpfs /dev/shm")
            self._shell(host, "mount -t tmpfs tmpfs /run && mkdir /run/fabricd /run/scratch")
        for host, daemon in self.daemons.items():
            self._shell(host, f"touch {SYSTEM_SOCKET} && mount --bind {daemon.socket} {SYSTEM_SOCKET}")
        subprocess.run(["mungekey", "--keyfile", self.folder / "munge.key"], check=True)
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._serve(
            "login", "munged", "--foreground", "--force", f"--socket={self.folder}/munge.sock", *files
        )
        until((self.folder / "munge.sock").exists)
        self._serve("login", "slurmctld", "-D")
        self._slurmds = {host: self._serve(host, "slurmd", "-D") for host in self.daemons}
        self.wait_until_idle()

    def _shell(self, host, script):
        self.testbed.host(HOSTS[host]).run("sh", "-c", script)

    def _serve(self, host, *command):
        with open(self.folder / f"{host}-{command[0]}.log", "a") as log:
            return self.start(*command, host=host, stdout=log)

    def start(self, *command, host="login", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **env):
        """Its errors are mixed with its output. It is ended with the cluster."""
        env = environment(**env)
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        command = [*self.testbed.host(HOSTS[host]).prefix, *map(str, command)]
        pipes = {"stdin": stdin, "stdout": stdout, "stderr": subprocess.STDOUT, "text": True}
        self._started.append(subprocess.Popen(command, env=env, cwd=self.folder, **pipes))
        return self._started[-1]

    def run(self, *command, **options):
        """The exit status, and all that it printed."""
        process = self.start(*command, **options)
        said = process.communicate(timeout=90)[0]
        return process.returncode, said

    def succeed(self, *command, **options):
        status, said = self.run(*command, **options)
        assert status == 0, said
        return said

    def wait_until_idle(self):
        until(lambda: self.run("sinfo", "--noheader", "--format=%D %t")[1] == "2 idle\n")

    def restart_slurmd(self, host):
        self._slurmds[host].terminate()
        self._slurmds[host].wait()
        self._slurmds[host] = self._serve(host, "slurmd", "-D")

    @contextlib.contextmanager
    def without_daemon(self, host):
        self._shell(host, "mount -t tmpfs tmpfs /run/fabricd")
        try:
            yield
        finally:
            self._shell(host, "umount /run/fabricd")

    @contextlib.contextmanager
    def installed(self, host):
        """With this checkout's programs in /opt/nodefabric/bin, and the rest of /opt as it was."""
        (self.folder / "opt/nodefabric").mkdir(parents=True, exist_ok=True)
        self._shell(host, f"ln -sfn {Path(sys.executable).parent} {self.folder}/opt/nodefabric/bin")
        self._shell(host, f"mount -t overlay overlay -o lowerdir={self.folder}/opt:/opt /opt")
        try:
            yield
        finally:
            self._shell(host, "umount --lazy /opt")

    def close(self):
        if len(self._started) > 1:
            self.run("scancel", "--signal=KILL", "--user=root")
        for process in reversed(self._started):
            with process:
                process.terminate()
