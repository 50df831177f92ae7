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
FIRST_SPECIAL_STEP: Final = 0xFFFFFFF0  # the ids of the batch step and the interactive step are at least this
QUERY_TIME: Final = 10.0
# srun reads these variables as if they were options. They describe a step of ranks, so they would make it
# refuse a step of one agent, narrow that step's share of the node, or garble its output.
FOR_RANKS: Final = re.compile(
    r"(SLURM|SRUN)_(N?(TASKS|CPUS|GPUS|TRES)_PER_(TASK|NODE|CORE|SOCKET|GPU)|GPUS|DISTRIBUTION|HOSTFILE|HINT"
    r"|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR)"
)


def allocation() -> list[Host]:
    """The allocated nodes, each with a slot for each of its tasks. Raises `ValueError`.

    The list is empty outside an allocation, if only this machine is allocated, and in a task that `srun` has
    already placed.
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
    # The counts are not the job's, but those of the `srun --pty` that we run in.
    if len(tasks) != len(hosts) or not any(tasks):
        tasks = [1] * len(hosts)
    return [Host(host.name, count) for host, count in zip(hosts, tasks, strict=True)]


def _is_task() -> bool:
    """Whether `srun` started us as a task. Batch scripts and interactive shells have a step id too."""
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
    """Start an agent as a step with the job's whole share of one node, so that Slurm confines its ranks."""
    unset = [f"--unset={os.fsdecode(name)}" for name in variables_for_ranks()]
    step = "--nodes=1 --ntasks=1 --whole --overlap --cpu-bind=none --mpi=none --export=ALL"
    step += " --unbuffered --quiet --job-name=fabricctl"
    return ["env", *unset, "srun", *step.split(), "-w", host.name, python, *AGENT]


def variables_for_ranks() -> dict[bytes, bytes]:
    """The variables that an agent's `srun` must not see. The agent passes them on to its ranks."""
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
    """Variables that make `srun` start MPI ranks, and end them all if one fails. The user's values win."""
    chosen = {"SLURM_KILL_BAD_EXIT": "1"}
    if command and os.path.basename(command[0]) in SUBMITTERS and (plugin := _mpi_plugin(command)):
        chosen["SLURM_MPI_TYPE"] = plugin
    return {name: os.environ.get(name) or value for name, value in chosen.items()}


def _mpi_plugin(command: Sequence[str]) -> str:
    """An MPI plugin that the program's library understands, or "" to keep the site's default."""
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
    """The command's output, or "" if it fails. The user's own command will then fail too, and say why."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=QUERY_TIME, check=True
        )
        return (done.stdout or done.stderr).decode(errors="replace")
    return ""
