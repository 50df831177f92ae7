"""The rings and the SDK, cross-compiled for aarch64 and run under qemu-user."""

from pathlib import Path

import pytest

from harness.libnf import CHANCY, TESTS, build
from harness.tools import need, succeeds

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
LEFT_OUT = (
    # qemu has no process_vm_readv, so large messages go through the daemon.
    "flow_while_the_daemon_is_stopped",
    "a_matched_one_cannot_be_cancelled",
    "only_large_messages_soon_leaves_the_daemon",
    "cannot_be_read_from_their_sender",
    # qemu ignores limits on memory, so these would never run out of it, or would take all of the machine's.
    "a_receiver_without_memory",
    "a_receive_that_runs_out_of_memory",
    "receipts_need_no_memory",
    # qemu may fail an assertion of its own when a forked child starts a thread.
    "a_forked_child_neither_disturbs",
    # It times out, probably because it picks its ring by the order of mappings, which is up to qemu.
    "a_corrupt_ring_ends_its_writer",
)


@pytest.mark.parametrize("program", ["match", "ring", "fuzz 0 3000"])
def test_the_c_library_passes(tmp_path, program):
    name, *arguments = program.split()
    built = build(tmp_path / name, TESTS / f"{name}.c", "-O2", "-static", *CHANCY, compiler=need(COMPILER))
    succeeds(need(EMULATOR), built, *arguments)


@pytest.mark.timeout(3600)
def test_the_daemons_ring_and_the_sdk_pass():
    need(COMPILER), need(EMULATOR)
    chosen = "-k", f"not ({' or '.join(LEFT_OUT)})"
    succeeds(ROOT / "tools/aarch64-run", "-m", "pytest", *chosen, "tests/core/test_ring.py", "tests/sdk")
