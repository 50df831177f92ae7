import os
import pickle
import subprocess
import sys

import cloudpickle
import pytest

# Importing torch takes seconds, so one process does it and forks the ranks of every test.
NURSERY = """
import os, pickle, signal, sys, traceback
import numpy, torch, torch.distributed.fsdp, torch._dynamo, torch.distributed.checkpoint

torch.set_num_threads(1)
orders, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while orders.peek():
    ranks = []
    for rank, order in enumerate(pickle.load(orders)):
        if not (pid := os.fork()):
            signal.alarm(100)
            try:
                pickle.loads(order)()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        ranks.append(pid)
    pickle.dump([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks], results)
    results.flush()
"""


@pytest.fixture(scope="session")
def fork_ranks(tmp_path_factory):
    """Runs each of some functions in a process that has torch loaded. Returns their exit codes and output."""
    log = tmp_path_factory.mktemp("torch") / "log"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("a") as output,
        log.open() as reader,
        subprocess.Popen([sys.executable, "-c", NURSERY], stderr=output, env=env, **pipes) as nursery,
    ):

        def run(functions):
            pickle.dump([cloudpickle.dumps(function) for function in functions], nursery.stdin)
            nursery.stdin.flush()
            return pickle.load(nursery.stdout), reader.read()

        yield run


@pytest.fixture
def job(fork_ranks, shared_nodes, tmp_path):
    """`@job(3)` runs the function on three ranks, which take turns on the nodes."""
    sockets, path = [node.socket for node in shared_nodes], str(tmp_path / "store")

    def on(size, join=True, exits=None, backend="fabric"):
        def run(body):
            def main(rank):
                import torch.distributed as dist

                os.environ |= {"FABRIC_SOCKET": sockets[rank % 2], "GLOO_SOCKET_IFNAME": "lo"}
                store = dist.FileStore(path, -1)
                if not join:
                    return body(rank, store)
                dist.init_process_group(backend, store=store, rank=rank, world_size=size)
                body(rank)
                dist.destroy_process_group()

            codes, output = fork_ranks([lambda rank=rank: main(rank) for rank in range(size)])
            assert codes == (exits or [0] * size) and "Traceback" not in output, output

        return run

    return on
