"""`python torch_suite.py [unittest's arguments]` runs the backend tests that come with torch, on "fabric".

They choose what to skip by the backend's name, so they are told that it is gloo too.
"""

import multiprocessing
import os
import unittest

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}

import torch._dynamo
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test


class Name(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("fabric", "gloo")

    def __ne__(self, other):
        return not self == other


distributed_test.BACKEND = Name("fabric")
new_group = dist.new_group


def new_fabric_group(*arguments, backend=None, **options):
    return new_group(*arguments, backend="fabric" if backend == "gloo" else backend, **options)


class Fabric(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


dist.new_group = new_fabric_group
torch.set_num_threads(1)
unittest.main()
