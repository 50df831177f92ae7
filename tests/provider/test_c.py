"""The provider's C: its style, libfabric's own tools, and its behaviour under the sanitizers."""

import graphlib
import os
import re
import subprocess

import pytest

from fabricctl.provider import PROVIDER, VARIABLES
from harness.ctl import ROOT, environment, fabricctl
from harness.daemons import until
from harness.libnf import SANITIZED, STRICT, build
from harness.mpi import PROGRAMS, carried
from harness.tools import need, succeeds

pytestmark = pytest.mark.slow

SOURCE = ROOT / "client/provider"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The variables that load such a build."""
    folder = tmp_path_factory.mktemp("sanitized")
    build(folder / PROVIDER.name, *SOURCE.glob("*.c"), "-shared", "-fPIC", "-Wl,-z,nodelete", *SANITIZED)
    return VARIABLES | {"FI_PROVIDER_PATH": str(folder)}


def test_the_provider_and_its_test_programs_are_formatted():
    succeeds(
        need("clang-format-14"), "--dry-run", "--Werror", *SOURCE.glob("*.[ch]"), *PROGRAMS.glob("*.[ch]")
    )


def test_clang_tidy_finds_nothing():
    succeeds(need("clang-tidy-14"), "--quiet", *SOURCE.glob("*.c"), "--", *STRICT)


def test_the_headers_include_each_other_in_one_direction():
    includes = {path.name: re.findall(r'#include "(.+)"', path.read_text()) for path in SOURCE.glob("*.h")}
    graphlib.TopologicalSorter(includes).prepare()  # raises CycleError, which names the headers


def test_the_provider_exports_only_its_entry_point_and_needs_neither_python_nor_libfabric():
    assert subprocess.check_output(["nm", "-Dj", "--defined-only", PROVIDER], text=True) == "fi_prov_ini\n"
    assert not re.search("libfabric|python|undefined", subprocess.getoutput(f"ldd -r {PROVIDER}"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Builds a program that calls libfabric itself, and takes the sockets of two daemons."""
    folder = tmp_path_factory.mktemp("programs")

    def compiled(name):
        if not (folder / name).exists():
            succeeds("gcc", *STRICT, *SANITIZED, PROGRAMS / f"{name}.c", "-lfabric", "-o", folder / name)
        return folder / name

    return compiled


def test_messages_arrive_though_names_clash_or_are_long(sanitized, compiled, cluster):
    a, packed, digested = cluster.start("a", "n" * 64, "m" * 65)
    env = environment(**sanitized, FABRIC_JOB="a job of mine, by name")
    for other, node in (a, "a"), (packed, packed.name), (digested, "#[0-9a-f]{16}"):
        names = succeeds(compiled("calls"), a.socket, other.socket, env=env)
        assert re.fullmatch(rf"a/a-job-of-mine--by-name-\w{{8}}\.0 and {node}/[0-9a-f]{{6}}\.0\n", names)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("program", ["objects", "access", "losses"])
def test_libfabrics_rules_hold_under_the_sanitizers(sanitized, compiled, shared_nodes, program, nodes):
    sockets = shared_nodes[0].socket, shared_nodes[nodes - 1].socket
    succeeds(compiled(program), *sockets, env=environment(**sanitized))


@pytest.mark.parametrize(
    "config", [{"kind": "udp"}, pytest.param({"eager_limit": 0}, marks=pytest.mark.long)], ids=str
)
def test_one_sided_operations_also_work_through_the_daemons(sanitized, compiled, cluster, config):
    a, b = cluster.start("a", "b", **config)
    succeeds(compiled("access"), a.socket, b.socket, env=environment(**sanitized))
    assert min(carried(a), carried(b)) > 2_000_000


def test_aborted_reads_and_writes_leave_nothing_behind(sanitized, compiled, cluster):
    a, b = cluster.start("a", "b", direct_links=0)  # a link that is lent midway would count as growth
    succeeds(compiled("aborts"), a.socket, b.socket, env=environment(**sanitized))


def test_the_sanitizers_find_nothing_in_an_mpi_job_that_is_asked_why(sanitized, mpich, shared_nodes):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    program = "env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0", mpich.build("messages.c")
    cases = "claimed=300000", "truncated=100", "threads=3", "one_sided=3000000", "stream=100000"
    with mpich.started(shared_nodes, 2, *program, *cases, env=sanitized) as job:
        until(lambda: job.has_said("streaming"))
        assert (
            "Endpoints: 2" in fabricctl("why", "--interval", 0.1, "--socket", shared_nodes[0].socket).stdout
        )
        job.end_input()
        assert job.wait() == 0, job.output()


def test_fi_pingpong_runs_between_two_nodes(testbed):
    a, b = testbed.start("a", "b")
    command = [
        need("fi_pingpong"),
        "-p",
        "nodefabric",
        "-e",
        "rdm",
        "-m",
        "tagged",
        "-c",
        "-I",
        "20",
        "-S",
        "100000",
    ]
    env = os.environ | VARIABLES
    with subprocess.Popen([*a.prefix, *command], env=env | {"FABRIC_SOCKET": a.socket}) as server:
        try:
            until(lambda: ":47592 " in testbed.host("a").run("ss", "-ltn"))
            succeeds(
                *b.prefix, *command, testbed.rails[0].addresses["a"], env=env | {"FABRIC_SOCKET": b.socket}
            )
            assert server.wait(30) == 0
        finally:
            server.kill()
    assert min(carried(a), carried(b)) > 2_000_000
