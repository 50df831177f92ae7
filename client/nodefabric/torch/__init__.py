"""The `torch.distributed` backend "fabric", for CPU tensors.

Torch finds it by an entry point, so nothing need import this. Every `import torch` does, then: the rest
is loaded only when a group is made.
"""

from typing import Any

__all__: list[str] = []


def _create_group(*arguments: Any) -> Any:
    from nodefabric.torch._group import create_group

    return create_group(*arguments)


class _Plugins(dict[str, Any]):
    """If `keys()` has any, torch 2.13 leaves a group such as "cpu:gloo" without a default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != "FABRIC"]


def _register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())
        dist.Backend.register_backend("fabric", _create_group, devices=["cpu"])


_register()
