"""What `run`, `exec` and `env` know of Slurm: the allocation that they are in, and what `srun` needs."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from typing import Final

from fabricctl import provider
from fabricctl.launch.hosts import Host, parse_hosts
from fabricctl.launch.site import AGENT, is_here

SUBMITTERS: Final = ("srun", "salloc", "sbatch")
FIRST_SPECIAL_STEP: Final = 0xFFFFFFF0  # the batch and interactive steps start here
QUERY_TIME: Final = 10.0
# srun takes these from the allocation or the user as if they were options. They are meant for a step of
# ranks, and would make it refuse a step of one agent, narrow its share of the node, or garble its output.
FOR_RANKS: Final = re.compile(
    r"(SLURM|SRUN)_(N?(TASKS|CPUS|GPUS|TRES)_PER_(TASK|NODE|CORE|SOCKET|GPU)|GPUS|DISTRIBUTION|HOSTFILE|HINT"
    r"|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR)"
)


def allocation() -> list[Host]:
    """The nodes that a job started from here should use, each with its tasks as slots. Raises `ValueError`.

    There are none outside an allocation, in one of this machine alone, and in a task that `srun` has placed.
    """
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    if not nodes or _is_task():
        return []
    try:
        hosts = parse_hosts(nodes)
    except ValueError as error:
        raise ValueError(f"SLURM_JOB_NODELIST: {error}") from None
    if _only_here(hosts):
        return []
    runs = re.findall(r"(\d{1,5})(?:\(x(\d{1,6})\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if len(tasks) != len(hosts) or not any(tasks):  # they are those of the step that gave us a terminal
        tasks = [1] * len(hosts)
    return [Host(host.name, count) for host, count in zip(hosts, tasks, strict=True)]


def _is_task() -> bool:
    """A batch script or an interactive shell has a task's variables too."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def _only_here(hosts: list[Host]) -> bool:
    return all(host.name == os.environ.get("SLURMD_NODENAME") or is_here(host) for host in hosts)


def share_out(hosts: list[Host], size: int) -> list[Host]:
    """The hosts, with `size` slots among them in the same proportions."""
    total = sum(host.slots or 0 for host in hosts)
    shares = [divmod(size * (host.slots or 0), total) for host in hosts]
    neediest = sorted(range(len(hosts)), key=lambda index: -shares[index][1])
    rounded_up = set(neediest[: size - sum(whole for whole, _ in shares)])
    return [Host(host.name, shares[index][0] + (index in rounded_up)) for index, host in enumerate(hosts)]


def agent_command(host: Host, python: str) -> list[str]:
    """A step that has the job's whole share of one node, so Slurm confines, counts and ends its ranks."""
    unset = [f"--unset={os.fsdecode(name)}" for name in variables_for_ranks()]
    step = "--nodes=1 --ntasks=1 --whole --overlap --cpu-bind=none --mpi=none --export=ALL"
    step += " --unbuffered --quiet --job-name=fabricctl"
    return ["env", *unset, "srun", *step.split(), "-w", host.name, python, *AGENT]


def variables_for_ranks() -> dict[bytes, bytes]:
    """Those that an agent's `srun` must not see. The agent gives them to its ranks."""
    return {name: value for name, value in os.environb.items() if FOR_RANKS.fullmatch(os.fsdecode(name))}


def submits_elsewhere(command: Sequence[str]) -> bool:
    """Whether the command hands its work to Slurm, which may run it later or on another machine."""
    name = os.path.basename(command[0])
    if name not in SUBMITTERS:
        return False
    nodes = os.environ.get("SLURM_JOB_NODELIST") or _ask("sinfo", "--noheader", "--format=%N")
    with contextlib.suppress(ValueError):
        return name == "sbatch" or not _only_here(parse_hosts(nodes))
    return True


def variables(command: Sequence[str] = ()) -> dict[str, str]:
    """What makes an `srun` start MPI ranks, and end them all if one fails. The user's own values stand."""
    chosen = {"SLURM_KILL_BAD_EXIT": "1"}
    if command and os.path.basename(command[0]) in SUBMITTERS and (plugin := _mpi_plugin(command)):
        chosen["SLURM_MPI_TYPE"] = plugin
    return {name: os.environ.get(name) or value for name, value in chosen.items()}


def _mpi_plugin(command: Sequence[str]) -> str:
    """One that the program's library understands, if the site's default is not. `--mpi` overrules it."""
    understood = provider.slurm_plugins(command[1:])
    default = re.search(r"^MpiDefault\s*=\s*(\S+)", _ask("scontrol", "show", "config"), re.M)
    if not understood or not default:
        return ""
    is_ours_to_choose = default[1] in ("none", "(null)") or default[1].startswith("pmi")
    if not is_ours_to_choose or default[1].startswith(understood):
        return ""
    installed = re.findall(r"\w+", _ask("srun", "--mpi=list"))
    return next((plugin for plugin in understood if plugin in installed), "")


def _ask(*command: str) -> str:
    """Nothing if it fails: the user's own command is about to fail too, and will say why."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=QUERY_TIME, check=True
        )
        return (done.stdout or done.stderr).decode(errors="replace")
    return ""
