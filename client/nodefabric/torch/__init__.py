"""The `torch.distributed` backend "fabric", for CPU tensors.

Torch loads this module through an entry point, so programs need not import it. That happens on every
`import torch`, so the rest of the package is imported only when a group is made.
"""

from typing import Any

__all__: list[str] = []


def _create_group(*arguments: Any) -> Any:
    from nodefabric.torch._group import create_group

    return create_group(*arguments)


class _Plugins(dict[str, Any]):
    """Torch's table of plug-in backends, with ours left out of `keys()`.

    As soon as `keys()` lists any plug-in, torch 2.13 gives a group such as "cpu:gloo" no default backend.
    Merely installing nodefabric would then break programs that never use it.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "FABRIC"]


def _register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())
        dist.Backend.register_backend("fabric", _create_group, devices=["cpu"])


_register()
