import pytest

from fabricctl.launch.hosts import Host, parse_hostfile, parse_hosts, place_ranks


def test_hostfile_is_read_as_people_type_it():
    text = (
        "# rack 1\r\n\r\n  a  \r\nB\tSlots = 2 # big\r\nc:3\r\n"
        "me@d.example slots=1 max_slots=4\r\nfd00::2\r\n[fd00::3]:2"
    )
    assert parse_hostfile(text) == [
        Host("a"),
        Host("b", 2),
        Host("c", 3),
        Host("me@d.example", 1),
        Host("fd00::2"),
        Host("fd00::3", 2),
    ]


@pytest.mark.parametrize(
    "line", ["b slots=two", "b c", "b:-1", "-oProxyCommand=x", "b;true", "b slot=2", "b:"]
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
