import getpass
import socket

import pytest

from fabricctl.launch.hosts import Host, parse_hostfile, parse_hosts, place_ranks
from fabricctl.launch.site import agent_command, is_here


def test_hostfile_is_read_as_people_type_it():
    text = (
        "# rack 1\r\n\r\n  a  \r\nB\tSlots = 2 # big\r\nc:3\r\n"
        "me@d.example slots=1 max_slots=4\r\nfd00::2\r\n[fd00::3]:2"
    )
    assert parse_hostfile(text) == [
        Host("a"),
        Host("B", 2),
        Host("c", 3),
        Host("me@d.example", 1),
        Host("fd00::2"),
        Host("fd00::3", 2),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Open MPI
        ("a cpu=2\nb count=3\nc max-slots=4", [("a", 2), ("b", 3), ("c", 4)]),
        ("a username=me slots=2 port=2222", [("me@a", 2, 2222)]),
        ("a // one\n/* b\nc */ d slots=2", [("a",), ("d", 2)]),
        # MPICH and Intel MPI
        ("a:2 ifhn=198.18.0.1\nb user=me", [("a", 2), ("me@b",)]),
        ("a:4 binding=user:0,1,2,3\nb:2 binding=map=0,3", [("a", 4), ("b", 2)]),
        # Grid Engine
        ("a 2 all.q@a UNDEFINED\nb.example 8 all.q@b.example <NULL>", [("a", 2), ("b.example", 8)]),
        ("a 2 all.q@a 0,0:0,1\nb 1", [("a", 2), ("b", 1)]),
        # Slurm
        ("n[08-10]", [("n08",), ("n09",), ("n10",)]),
        ("n[9-10,12]:2,login\nx*3", [("n9", 2), ("n10", 2), ("n12", 2), ("login",), ("x", 3)]),
        ("r[1-2]n[1,3]-ib", [("r1n1-ib",), ("r1n3-ib",), ("r2n1-ib",), ("r2n3-ib",)]),
        ("[198.18.0.1]:2", [("198.18.0.1", 2)]),
        # An ssh alias keeps its case, yet two spellings are one host.
        ("GPU-Box\ngpu-box", [("GPU-Box",), ("GPU-Box",)]),
    ],
)
def test_hostfiles_of_other_launchers_mean_what_they_mean_there(text, expected):
    assert parse_hostfile(text) == [Host(*host) for host in expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("n[4-1]", "runs backwards"),
        ("n[1-999999999]", "over the limit"),
        ("r[1-999]n[1-999]", "over the limit"),
        ("a:2 slots=3", "gives its slots twice"),
        ("me@a username=you", "gives its user twice"),
        ("a port=2201, a port=2202", "has the ports 2201 and 2202"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(line, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        parse_hostfile(line)


def test_this_machine_is_known_by_its_names_and_addresses():
    here = ["LocalHost", socket.gethostname(), "127.0.0.2", "::1", f"{getpass.getuser()}@localhost"]
    assert all(map(is_here, parse_hosts(",".join(here))))
    assert not any(
        map(is_here, parse_hosts("far,198.18.9.9,someone@localhost,localhost..x,localhost port=2222"))
    )


def test_ssh_gets_the_user_the_port_and_the_alias_as_typed():
    command = agent_command(*parse_hosts("GPU-Box username=Me port=2222"), ["ssh"], "python")
    assert command[-5:-1] == ["-p", "2222", "--", "Me@GPU-Box"]


@pytest.mark.parametrize(
    "line",
    ["b slots=two", "b c", "b:-1", "-oProxyCommand=x", "b;true", "b slot=2", "b:", "b[1-", "b user=-x", "^b"],
)
def test_bad_line_is_named(line):
    with pytest.raises(ValueError, match="line 2: expected") as error:
        parse_hostfile(f"a\n{line}\n")
    assert line in str(error.value)


@pytest.mark.parametrize(
    ("hosts", "size", "per_host", "expected"),
    [
        ("a,b", None, None, {"a": [0], "b": [1]}),
        ("a,b", 5, None, {"a": [0, 1, 2], "b": [3, 4]}),
        ("a,b,c", 2, None, {"a": [0], "b": [1]}),
        ("a:2,b:1", None, None, {"a": [0, 1], "b": [2]}),
        ("a:2,b:4", 3, None, {"a": [0, 1], "b": [2]}),
        ("a:1,b", 4, None, {"a": [0], "b": [1, 2, 3]}),
        ("a,b,a", None, None, {"a": [0, 2], "b": [1]}),
        ("a:0,b:2", None, None, {"b": [0, 1]}),
        ("a:8,b,a", None, 2, {"a": [0, 1], "b": [2, 3]}),
    ],
)
def test_ranks_fill_the_hosts_in_order(hosts, size, per_host, expected):
    assert place_ranks(parse_hosts(hosts), size, per_host) == expected


@pytest.mark.parametrize(
    ("hosts", "size", "cause"),
    [("a:2,b:1", 4, "slots for 3 ranks"), ("a:0", None, "slots for 0"), ("a", 10**12, "over the limit")],
)
def test_job_that_cannot_fit_is_refused(hosts, size, cause):
    with pytest.raises(ValueError, match=cause):
        place_ranks(parse_hosts(hosts), size, None)
