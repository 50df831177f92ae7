"""Importing this registers the `torch.distributed` backend "fabric", for CPU tensors.

import nodefabric.torch
torch.distributed.init_process_group("fabric")
"""

from torch.distributed import Backend as _Backend

from nodefabric.torch._group import NAME as _NAME
from nodefabric.torch._group import FabricGroup as _FabricGroup

__all__: list[str] = []

_Backend.register_backend(_NAME, _FabricGroup, devices=["cpu"])
