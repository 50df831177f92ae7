"""The C library on its own: its style, its tests and its fuzzer, and the simulator on a sanitized build."""

import os
import subprocess
import sys

import msgspec
import pytest

from harness.libnf import CHANCY, SANITIZED, SOURCE, STRICT, TESTS, build, stand_in
from harness.tools import need, succeeds

pytestmark = pytest.mark.slow


def test_it_is_formatted():
    succeeds(need("clang-format-14"), "--dry-run", "--Werror", *SOURCE.rglob("*.[ch]"), *TESTS.glob("*.[ch]"))


@pytest.mark.parametrize("name", sorted(str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.c")))
def test_clang_tidy_finds_nothing(name):
    succeeds(need("clang-tidy-14"), "--quiet", SOURCE / name, "--", *STRICT)


def test_it_exports_only_its_interface_and_needs_no_python(tmp_path):
    library = stand_in(tmp_path, "-O2", "-fvisibility=hidden", "-Wl,--no-undefined")
    names = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True).split()
    assert "nf_start" in names and all(name.startswith("nf_") for name in names)


@pytest.mark.parametrize("program", ["match", "ring", "fuzz 0 3000", "fuzz_links 0 400"])
def test_it_passes_under_the_sanitizers(tmp_path, program):
    name, *arguments = program.split()
    succeeds(build(tmp_path / name, TESTS / f"{name}.c", "-O1", *SANITIZED, *CHANCY), *arguments)


def test_the_reader_of_msgpack_skips_what_it_does_not_know_and_stays_in_bounds(tmp_path):
    succeeds(
        "gcc", *STRICT, *SANITIZED, TESTS / "unpack.c", SOURCE / "base/msgpack.c", "-o", tmp_path / "unpack"
    )
    new = [None, True, -1, -300, 1.5, b"bytes", "x" * 40, {"ok": [*range(20)]}]
    reply = msgspec.msgpack.encode({"new": new, "ok": {"text": "too long to fit", "number": 1 << 40}})
    assert subprocess.check_output([tmp_path / "unpack"], input=reply) == b"too lon %d" % (1 << 40)


def test_the_simulator_keeps_every_promise_on_a_sanitized_build_and_without_memory(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    preload = f"{runtime} {stand_in(tmp_path, *SANITIZED, *CHANCY)}"
    env = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    for scene, seeds in (
        ("story", "100"),
        ("linked", "100"),
        ("taken_back", "100"),
        ("collectives", "20"),
        ("starved", "30"),
        ("ahead", "5"),
    ):
        succeeds(
            sys.executable, "-m", "simulation", "run", seeds, "--scene", scene, env=env, cwd=TESTS.parent
        )
