"""Prints, as JSON, every public name of the SDK and of `MPI`, with its parameters or its base classes."""

import asyncio
import contextlib
import inspect
import json

import nodefabric
from nodefabric import MPI

PROTOCOLS = {
    f"__{name}__" for name in ["enter", "exit", "aenter", "aexit", "await", "iter", "len", "getitem", "call"]
}
ACCIDENTS = {"Final", "code", "lend", "point", "span"}  # visible in `MPI`, but no part of mpi4py
surface = {}


def own_self(function):
    return inspect.signature(function, follow_wrapped=False).parameters.get("self")


def parameters(function):
    """(name, kind, default) of each. None if it does not say, or stands for a missing part of MPI."""
    if getattr(function, "__qualname__", None) == "unsupported.<locals>.refuse":
        return None
    with contextlib.suppress(ValueError):
        shown = list(inspect.signature(function).parameters.values())
        # A method that wraps a function shows that function's parameters, but the instance goes to its own.
        if instance := own_self(inspect.unwrap(function, stop=own_self)):
            shown[0] = instance
        return [
            (each.name, each.kind.name, None if each.default is each.empty else repr(each.default))
            for each in shown
        ]


def add(path, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__ if issubclass(base, BaseException)]
        surface[path] = {"bases": bases}
        add_members(path, value)
    elif inspect.isroutine(value) and not path.endswith("__"):
        surface[path] = {"parameters": parameters(value)}
    else:
        surface[path] = {}


def add_members(path, owner):
    for name in dir(owner):
        if name in PROTOCOLS or not (name.startswith("_") or name in ACCIDENTS):
            value = getattr(owner, name, None)
            if not inspect.ismodule(value):
                add(f"{path}.{name}", value)


def add_attributes(path, instance):
    """Some exist only on an instance."""
    surface.update({f"{path}().{name}": {} for name in dir(instance) if not name.startswith("_")})


def add_error(call):
    try:
        call()
    except nodefabric.FabricError as error:
        add_attributes(f"nodefabric.{type(error).__name__}", error)


async def add_asyncio_instances():
    async with nodefabric.open() as ep:
        add_attributes("nodefabric.Endpoint", ep)
        add_attributes("nodefabric.Request", ep.irecv())
    async with nodefabric.join() as ep:
        add_attributes("nodefabric.JoinedEndpoint", ep)


for module in (nodefabric, nodefabric.sync):
    for name in module.__all__:
        add(f"{module.__name__}.{name}", getattr(module, name))
add_members("nodefabric.MPI", MPI)

with nodefabric.sync.open(connect_timeout=0.01) as ep:
    add_attributes("nodefabric.sync.Endpoint", ep)
    add_error(lambda: ep.recv("absent"))
with nodefabric.sync.join() as ep:
    add_attributes("nodefabric.sync.JoinedEndpoint", ep)
    add_attributes("nodefabric.sync.Request", ep.isend(0, b"one"))
    ep.send(0, b"two")
    add_attributes("nodefabric.Envelope", ep.probe())
    add_attributes("nodefabric.Message", ep.recv())
    add_error(lambda: ep.recv_into(bytearray(1)))
asyncio.run(add_asyncio_instances())
print(json.dumps(surface))
