import gc
import subprocess
import sys
from pathlib import Path

import pytest

from simulation import scenes
from simulation.plants import PLANTS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulator")]


def simulate(*arguments):
    command = [sys.executable, "-m", "simulation", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.parametrize("scene", ["story", "linked"])
@pytest.mark.parametrize("first", range(0, 500, 100))
def test_every_promise_holds_under_random_faults(scene, first):
    for seed in range(first, first + 100):
        try:
            getattr(scenes, scene)(seed)
        except Exception as error:
            error.add_note(f"To see it happen, in tests/: python -m simulation replay {seed} --scene {scene}")
            raise


def test_seed_replays_exactly_in_another_process():
    trace = []
    digest = scenes.story(3, trace.append)
    assert simulate("replay", "3").stdout.splitlines() == [*trace, f"digest {digest:08x}"]
    assert [scenes.story(seed) for seed in range(20)] == [scenes.story(seed) for seed in range(20)]


def test_crossing_connects_reuse_no_buffer_that_a_nic_has_yet_to_read():
    for seed in range(10):
        scenes.crossing_connects(seed)


def test_ack_on_one_link_frees_no_frame_that_another_has_yet_to_read():
    for seed in range(10):
        scenes.late_acks(seed)


def test_stray_hellos_are_dropped_and_probes_find_every_message():
    for seed in range(10):
        scenes.stray_hellos(seed)


def test_proof_from_an_earlier_life_does_not_unseat_the_present_one():
    for seed in range(10):
        scenes.late_proof(seed)


def test_buffer_of_a_receive_that_timed_out_is_never_written_again():
    for seed in range(20):
        scenes.interrupted(seed)


def test_stopped_senders_hold_up_only_their_own_transfers():
    for seed in range(4):
        scenes.stopped_senders(seed)


def test_sends_that_are_retried_leave_nothing_behind():
    for seed in range(4):
        scenes.retries(seed)


def test_payloads_that_are_pushed_arrive_whole_and_in_order():
    for seed in range(20):
        scenes.ahead(seed)


def test_a_send_that_is_taken_back_leaves_no_bytes_and_reorders_nothing():
    for seed in range(100):
        scenes.taken_back(seed)


def test_order_holds_as_pairs_change_between_direct_rings_and_the_daemon():
    for seed in range(60):
        scenes.routes(seed)


def test_a_direct_ring_keeps_its_promises_beside_dying_corrupt_and_foreign_senders():
    for seed in range(24):
        scenes.neighbours(seed)


def test_a_collective_is_right_or_names_the_rank_that_was_lost():
    for seed in range(60):
        scenes.collectives(seed)


def test_a_call_reaches_the_new_life_though_the_old_one_s_end_lies_unread():
    for seed in range(30):
        scenes.new_life(seed)


def test_64_nodes_of_96_endpoints_all_connect_at_once():
    scenes.crowd(0)
    gc.collect()  # its arenas are 11 GB of address space, with which a smaller machine could not fork


@pytest.mark.parametrize("name", PLANTS)
def test_planted_bug_is_caught(name):
    result = simulate("plant", name)
    assert result.returncode == 0, result.stdout + result.stderr
