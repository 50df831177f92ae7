"""How the launcher merges its ranks' output."""

import pytest

from fabricctl.launch.terminal import Lines


@pytest.mark.parametrize(
    ("tagged", "writes", "shown"),
    [
        (False, [(0, b"a"), (1, b"b\n"), (0, b"c\n")], [b"", b"b\n", b"ac\n"]),
        (False, [(0, b"\r1%"), (0, b"\r2"), (0, b"%"), (0, b"\n")], [b"\r1%", b"\r2", b"%", b"\n"]),
        (False, [(0, b"1%\r"), (1, b"news\n"), (0, b"2%\r")], [b"1%\r", b"\nnews\n", b"2%\r"]),
        (True, [(0, b"\r1%"), (1, b"\r5%"), (0, b"\r2%")], [b"\r[0] 1%", b"\r[1] 5%", b"\r[0] 2%"]),
        (True, [(0, b"1%\r"), (0, b"2%\r"), (1, b"news\n")], [b"[0] 1%\r", b"[0] 2%\r", b"\n[1] news\n"]),
        (True, [(0, b"a\r\n\r\n\nb\r"), (0, b"\n")], [b"[0] a\r\n[0] \r\n[0] \n[0] b\r", b"\n"]),
    ],
)
def test_lines_stay_whole_and_progress_bars_show_at_once(tagged, writes, shown):
    lines = Lines(tagged)
    assert [lines.take(*write) for write in writes] == shown


def test_a_rank_that_exits_ends_its_bar():
    lines = Lines(tagged=False)
    lines.take(0, b"\r50%")
    assert [lines.finish(1), lines.finish(0), lines.finish(0)] == [b"", b"\n", b""]
