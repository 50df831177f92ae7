"""Every public name of the release exists today, and takes every call that it took."""

import json

import pytest

from harness.jobs import environment
from harness.releases import NEW, OLD

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

pytestmark = pytest.mark.slow


def accepts(today, released):
    """Whether the parameters are those released, but for new ones that no old call need give."""
    if released is None or today is None:
        return released is None
    if today and today[0][0] == "self":  # nobody names it, and compiled methods differ in whether one may
        today, released = today[1:], released[1:]
    positional = [each for each in released if each[1] in BY_POSITION]
    added = [each for each in today if each not in released]
    return (
        today[: len(positional)] == positional
        and all(each in today for each in released)
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    )


def test_every_public_name_and_signature_is_kept(cluster, client):
    daemons = cluster.start("a")
    released, today = (
        json.load(
            client(
                release,
                daemons[0],
                "surface",
                MPI4PY_RC_INITIALIZE="0",
                **environment(daemons, release.name, 0, 1),
            ).stdout
        )
        for release in (OLD, NEW)
    )
    assert {"nodefabric.sync.Endpoint.send", "nodefabric.Truncated().size", "nodefabric.MPI.Comm.Send"} < set(
        released
    )
    assert sorted(released.keys() - today.keys()) == []
    changed = {
        name: (was, today[name])
        for name, was in released.items()
        if not accepts(today[name].get("parameters"), was.get("parameters"))
        or not set(was.get("bases", ())) <= set(today[name].get("bases", ()))
    }
    assert changed == {}
