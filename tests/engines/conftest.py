import os
import pickle
import subprocess
import sys

import cloudpickle
import pytest

# Importing torch takes seconds, so one process does it and forks the ranks of every test.
NURSERY = """
import os, pickle, signal, sys, traceback
import numpy, torch, torch.distributed.fsdp, torch._dynamo, nodefabric.torch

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
