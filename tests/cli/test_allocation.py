"""How `fabricctl run` reads a Slurm allocation. tests/jobs/test_slurm.py has the real thing."""

import os
import socket

import pytest

from fabricctl.launch.hosts import Host
from fabricctl.launch.slurm import allocation, share_out

JOB = {"SLURM_JOB_NODELIST": "n[08-10]", "SLURM_TASKS_PER_NODE": "4(x2),1"}
NODES = [Host("n08", 4), Host("n09", 4), Host("n10", 1)]


@pytest.mark.parametrize(
    ("variables", "hosts"),
    [
        ({}, []),
        (JOB, NODES),
        (JOB | {"SLURM_STEP_ID": "4294967290"}, NODES),  # salloc's shell, on the first node
        (JOB | {"SLURM_STEP_ID": "3"}, []),  # one of the tasks that srun has placed
        (
            JOB | {"SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1", "SLURM_TASKS_PER_NODE": "1"},  # srun --pty
            [host._replace(slots=1) for host in NODES],
        ),
        ({"SLURM_JOB_NODELIST": socket.gethostname()}, []),
        ({"SLURM_JOB_NODELIST": "alias", "SLURMD_NODENAME": "alias"}, []),
        ({"SLURM_JOB_NODELIST": "other"}, [Host("other", 1)]),
    ],
)
def test_the_allocation_is_used_unless_srun_has_placed_us_or_it_is_only_here(monkeypatch, variables, hosts):
    monkeypatch.setattr(os, "environ", variables)
    assert allocation() == hosts


def test_a_node_list_that_makes_no_sense_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_NODELIST": "n[9-1]"})
    with pytest.raises(ValueError, match="SLURM_JOB_NODELIST: the range 9-1 runs backwards"):
        allocation()


@pytest.mark.parametrize(("size", "slots"), [(9, [4, 4, 1]), (1, [1, 0, 0]), (4, [2, 2, 0]), (19, [9, 8, 2])])
def test_ranks_are_shared_out_in_proportion_to_the_tasks(size, slots):
    assert [host.slots for host in share_out(NODES, size)] == slots
