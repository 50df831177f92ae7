"""The checks of `fabricctl doctor`. They judge what the daemon reports, and neither ask nor print."""

import resource
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Final, Literal, NamedTuple

from fabric_core.config import VERBS_KINDS
from fabric_core.limits import MIB
from fabric_core.release import VERSION
from fabric_core.ring import ring
from fabricctl import provider
from fabricctl.common import bytes_text, ip_of

Facts = dict[str, Any]  # the answer to `examine`

NOFILE_NEEDED: Final = 4096  # about 600 endpoints
NOFILE_OF_A_USER: Final = 1024
MEMLOCK_FOR_CLIENTS: Final = 1024 * MIB  # in addition to the rails' own buffers and queues
UDP_BUFFER: Final = 4 * MIB
ROOMY_TIMEOUT: Final = 2.0  # a peer_timeout that leaves room for a restart
REINSTALL: Final = "install a wheel built for this Python, or run `make build` in a checkout"


class Finding(NamedTuple):
    level: Literal["problem", "advice"]
    check: str
    text: str
    fix: str


class Install(NamedTuple):
    """The installation that `fabricctl` itself runs from, and its user's limit on open files."""

    version: str
    compiled: bool
    nofile: int
    mpi_trouble: str = ""  # why MPI programs cannot use the provider, then a full stop, then the fix


def this_install() -> Install:
    nofile = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    mpi_trouble = provider.trouble() or provider.trouble_with_command(["mpiexec"])
    return Install(VERSION, not ring.__file__.endswith(".py"), nofile, mpi_trouble)


def diagnose(facts: Facts, install: Install) -> list[Finding]:
    """Every finding, with the problems before the advice."""
    findings = [*this_user(install), *_releases(facts, install)]
    for check in (_limits, _keys, _encryption, _rails, _rdma, _reachability, _mtus, _timeouts):
        findings += check(facts)
    return sorted(findings, key=lambda finding: finding.level != "problem")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    return ", ".join(ordered[:5]) + f" and {len(ordered) - 5} more" * (len(ordered) > 5)


def this_user(install: Install) -> Iterator[Finding]:
    if not install.compiled:
        yield Finding("problem", "compiled", "this SDK is not compiled, and many times slower", REINSTALL)
    if install.nofile < NOFILE_OF_A_USER:
        text = f"your programs may open only {install.nofile} files, and each endpoint takes six"
        yield Finding("advice", "nofile", text, f"ulimit -n {NOFILE_OF_A_USER}")
    if install.mpi_trouble:
        text, _, fix = install.mpi_trouble.rpartition(". ")
        yield Finding("advice", "mpi", text, fix)


def _releases(facts: Facts, install: Install) -> Iterator[Finding]:
    status = facts["status"]
    if not status["compiled"]:
        fix = f"{REINSTALL}; then `fabricctl restart`"
        yield Finding("problem", "compiled", "the daemon is not compiled, and many times slower", fix)
    if status["version"] != install.version:
        text = f"the daemon runs {status['version']}, and {install.version} is installed here"
        yield Finding("advice", "version", text, "install one release for both, and run `fabricctl restart`")
    others = defaultdict(list)
    for peer in status["peers"]:
        if peer["state"] != "down" and peer["release"] != status["version"]:
            others[peer["release"]].append(peer["node"])
    for release, peers in others.items():
        text = f"this node runs {status['version']}, and {release} runs on {_some(peers)}"
        yield Finding("advice", "version", text, "finish the upgrade, with `fabricctl restart` on each node")


def _limits(facts: Facts) -> Iterator[Finding]:
    nofile = facts["nofile"]
    used = facts["descriptors"] + sum(len(peer["links"]) for peer in facts["status"]["peers"])
    if nofile is not None and nofile < max(NOFILE_NEEDED, 2 * used):
        text = f"the daemon may open {nofile} files and uses about {used}; each endpoint takes six"
        fix = "set LimitNOFILE=524288 in its unit, or raise `ulimit -Hn`, and start it anew"
        yield Finding("problem", "nofile", text, fix)
    small = [name for name, size in facts["sysctls"].items() if size < UDP_BUFFER]
    if small and any(rail["kind"] == "udp" for rail in facts["status"]["rails"]):
        size = bytes_text(min(facts["sysctls"].values()))
        settings = " ".join(f"{name}={UDP_BUFFER}" for name in small)
        text = f"UDP sockets may buffer only {size}, which slows a fast network"
        yield Finding("advice", "buffers", text, f"sysctl -w {settings}; then `fabricctl restart`")


def _keys(facts: Facts) -> Iterator[Finding]:
    for key in (facts["key"], *facts["other_keys"]):
        yield from _key(key)
        if key and key.get("guessable"):
            text = f"{key['path']} is short or not random, so whoever sees a handshake may guess it offline"
            fix = (
                "run `fabricctl keygen NEW`, and copy that to every node. Then set key_file to [OLD, NEW], "
                "to [NEW, OLD], and to NEW, with `fabricctl restart` on every node after each step"
            )
            yield Finding("problem", "key", text, fix)


def _key(key: Facts | None) -> Iterator[Finding]:
    if key is None:
        fix = "for a cluster, run `fabricctl keygen FILE`, copy it to every node, and set key_file"
        yield Finding("advice", "key", "there is no key_file, so the daemon stays on loopback", fix)
    elif "error" in key:
        text = f"{key['path']} can no longer be read: {key['error']}"
        yield Finding("problem", "key", text, "put it back, or the daemon will not start again")
    elif key["mode"] & stat.S_IRWXO:
        text = f"{key['path']} has mode {key['mode']:o}, so any user can pose as any other"
        yield Finding("problem", "key", text, f"chmod o= {key['path']}, and replace the key on every node")
    elif key["mode"] & stat.S_IWGRP:
        text = f"{key['path']} has mode {key['mode']:o}, so its group can replace it"
        yield Finding("problem", "key", text, f"chmod g-w {key['path']}")


def _is_exposed(rail: Facts, link: Facts) -> bool:
    """Whether the link is unencrypted, and neither on loopback nor on an RDMA rail that is set to be so."""
    if link["state"] != "up" or link["encrypted"]:
        return False
    if link["kind"] in VERBS_KINDS:
        return bool(rail["encryption"] != "off")
    return not ip_of(link["address"]).is_loopback


def _encryption(facts: Facts) -> Iterator[Finding]:
    status = facts["status"]
    for rail in status["rails"]:
        name = rail["name"]
        links = [(peer["node"], link) for peer in status["peers"] for link in peer["links"]]
        if exposed := [peer for peer, link in links if link["rail"] == name and _is_exposed(rail, link)]:
            text = f"rail {name} is not encrypted to {_some(exposed)}: anyone on the path can read and forge"
            where = "here" if rail["encryption"] == "off" else "there"
            fix = f'set encryption = "preferred" or "required" {where}'
            yield Finding("advice", "encryption", text, fix)
        if failures := rail["auth_failures"]:
            text = (
                f"rail {name} has dropped what failed authentication, {failures} time{'s' * (failures > 1)}"
            )
            fix = "look in the log for a node with another key; else something on the path alters packets"
            yield Finding("advice", "encryption", text, fix)


def _rails(facts: Facts) -> Iterator[Finding]:
    for rail in facts["status"]["rails"]:
        name = rail["name"]
        if rail["state"] == "down":
            look = "`rdma link` and `ibv_devinfo -v`" if rail["kind"] in VERBS_KINDS else "`ip address`"
            fix = f"check that the device is there and cabled, and compare its [[rail]] with {look}"
            yield Finding("problem", "rail", f"rail {name} is down: {rail['reason']}", fix)
        elif rail["drained"]:
            yield Finding("advice", "rail", f"rail {name} is drained", f"fabricctl rail resume {name}")
    for problem in facts["status"]["problems"]:
        text, _, fix = problem.partition(". ")
        yield Finding("problem", "rail", text, fix)
    for notice in facts["status"]["notices"]:
        if not notice.startswith(("RDMA is off", "UDP sockets")):  # those have checks of their own
            text, _, fix = notice.partition(". ") if ". " in notice else notice.partition(": ")
            yield Finding("advice", "rail", text, fix or "see docs/reference/networking.md")


def _rdma(facts: Facts) -> Iterator[Finding]:
    status = facts["status"]
    rails = [rail for rail in status["rails"] if rail["kind"] in VERBS_KINDS]
    if facts["rdma_devices"] and not rails:
        off = [notice for notice in status["notices"] if notice.startswith("RDMA is off")]
        text = "; ".join([f"no rail uses {_some(facts['rdma_devices'])}", *off])
        fix = (
            "see that `rdma link` shows it as active; beside any [[rail]], list rails of the kinds ud and rc"
        )
        yield Finding("advice", "rdma", text, fix)
    own = sum(rail.get("memlock_needed", 0) for rail in rails)
    if rails and facts["memlock"] is not None and facts["memlock"] < own + MEMLOCK_FOR_CLIENTS:
        taken = f" and its rails' buffers and queues take up to {bytes_text(own)}" * bool(own)
        text = f"the daemon may lock only {bytes_text(facts['memlock'])}{taken}, so RDMA has to copy"
        fix = "set LimitMEMLOCK=infinity in its unit, or `ulimit -l unlimited`, and start it anew"
        yield Finding("problem", "memlock", text, fix)
    for rail in rails:
        # InfiniBand routes by LID, and all its GIDs are link-local, so this concerns only RoCE.
        if not rail.get("lid") and rail.get("gid", "").startswith("fe80:"):
            text = f"rail {rail['name']} uses the link-local GID {rail['gid']}, which no router forwards"
            fix = f"give the interface of {rail['device']} an IP address, or set gid_index to a RoCE v2 entry"
            yield Finding("advice", "gid", text, fix)


def _reachability(facts: Facts) -> Iterator[Finding]:
    status = facts["status"]
    if lost := [peer for peer in status["peers"] if peer["state"] == "down" and peer["listed"]]:
        text = f"no link to {_some(peer['node'] for peer in lost)}: {lost[0]['reason']}"
        fix = "start fabricd there with the same key, and open each rail's port in the firewall"
        yield Finding("problem", "reach", text, fix)
    for rail in status["rails"]:
        reasons = {
            peer["node"]: link["reason"]
            for peer in status["peers"]
            for link in peer["links"]
            if peer["state"] != "down" and (link["rail"], link["state"]) == (rail["name"], "down")
        }
        if reasons and rail["state"] == "up":
            text = f"rail {rail['name']} does not reach {_some(reasons)}: {next(iter(reasons.values()))}"
            fix = "check the cable, the switch and the firewall, and run `fabricctl doctor` there"
            yield Finding("problem", "reach", text, fix)
    if silent := [name for name, settings in facts["peer_settings"].items() if settings is None]:
        text = f"no answer from the daemon on {_some(silent)}"
        yield Finding("problem", "reach", text, "see whether it is stopped, or its node is overloaded")


def _mtus(facts: Facts) -> Iterator[Finding]:
    for rail in facts["status"]["rails"]:
        name, ours = rail["name"], rail.get("mtu")
        others = defaultdict(list)
        for peer in facts["status"]["peers"]:
            mtus = (facts["peer_settings"].get(peer["node"]) or {}).get("mtus", {})
            for link in peer["links"]:
                if ours and link["rail"] == name and mtus.get(link["peer_rail"], ours) != ours:
                    others[mtus[link["peer_rail"]]].append(peer["node"])
        command = f"`ip link set {rail.get('interface', 'NIC')} mtu N`"
        for theirs, peers in others.items():
            text = f"rail {name} has MTU {ours} here, and {theirs} on {_some(peers)}"
            yield Finding("problem", "mtu", text, f"give every node of the rail the same, with {command}")
        if holes := [peer for peer, its_rail in facts["black_holes"] if its_rail == name]:
            text = f"rail {name} carries small packets to {_some(holes)}, and loses those of its MTU, {ours}"
            yield Finding(
                "problem", "mtu", text, f"raise the switches' MTU, or lower the nodes' with {command}"
            )


def _timeouts(facts: Facts) -> Iterator[Finding]:
    ours = facts["peer_timeout"]
    settings = facts["peer_settings"].items()
    if unlike := [name for name, theirs in settings if theirs and theirs["peer_timeout"] != ours]:
        text = f"peer_timeout is {ours:g} s here and differs on {_some(unlike)}; the shorter one ends jobs"
        yield Finding("advice", "timeout", text, "use one config on every node")
    if ours < ROOMY_TIMEOUT:
        text = f"a peer_timeout of {ours:g} s leaves little room for a restart or a busy node"
        yield Finding("advice", "timeout", text, f"set peer_timeout to {ROOMY_TIMEOUT:g} or more")
