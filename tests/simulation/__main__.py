"""Runs the simulator: `python -m simulation --help`, in this folder's parent."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from harness.libnf import stand_in
from simulation.plants import PLANTS
from simulation.source import interpret

SCENES = ("story", "crossing_connects", "late_acks", "stray_hellos", "late_proof", "interrupted", "crowd")
SCENES += ("stopped_senders", "retries", "taken_back", "new_life", "routes", "neighbours", "collectives")
SCENES += ("starved", "linked", "ahead")
PATIENCE = 300  # seeds, for a planted bug

source_option = click.option(
    "--source",
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, given: given and interpret(),
    help="Interpret the core, for a debugger or before a rebuild.",
)


def load(scene):
    return getattr(importlib.import_module("simulation.scenes"), scene)


def failures(scene, seeds):
    play = load(scene)
    for seed in seeds:
        try:
            play(seed)
        except Exception as error:
            yield seed, f"{type(error).__name__}: {error}"


def elsewhere(*arguments, **options):
    """Another process, since a core that has been imported cannot be changed."""
    command = [sys.executable, "-m", "simulation", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], **options)


@click.group()
def main():
    """Runs the real protocol core on virtual time, under faults that a seed chooses."""


@main.command()
@click.argument("count", default=10_000)
@click.option("--first", default=0, help="The first seed.")
@click.option("--scene", default="story", type=click.Choice(SCENES))
@source_option
def run(count, first, scene):
    """Run COUNT seeds, and name those that fail."""
    failed = 0
    for start in range(first, first + count, 500):
        end = min(start + 500, first + count)
        for seed, failure in failures(scene, range(start, end)):
            failed += 1
            print(f"seed {seed}: {failure}", flush=True)
        print(f"{end - first} seeds, {failed} failed, {time.process_time():.0f} s of CPU", flush=True)
    sys.exit(failed > 0)


@main.command()
@click.argument("seed", type=int)
@click.option("--scene", default="story", type=click.Choice(SCENES))
@source_option
def replay(seed, scene):
    """Print all that happens under SEED."""
    print(f"digest {load(scene)(seed, print):08x}")


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PLANTS)))
def plant(names):
    """Plant each bug in turn (or those of NAMES), and run seeds until one finds it."""
    if len(names) != 1:
        sys.exit(max(elsewhere("plant", name).returncode for name in names or PLANTS))
    bug = PLANTS[names[0]]
    if bug.file.endswith(".py"):
        interpret(bug.file, bug.right, bug.wrong)
    elif not os.environ.pop("LD_PRELOAD", None):  # once it is loaded, it is not for our children
        with tempfile.TemporaryDirectory() as folder:
            library = stand_in(folder, "-w", change=(bug.file, bug.right, bug.wrong))
            sys.exit(elsewhere("plant", *names, env=os.environ | {"LD_PRELOAD": str(library)}).returncode)
    print(f"{names[0]}: {bug.bug}", flush=True)
    for seed, failure in failures(bug.run, range(PATIENCE)):
        if elsewhere(
            "replay", str(seed), "--scene", bug.run, "--source", stdout=subprocess.DEVNULL
        ).returncode:
            sys.exit(f"    seed {seed} fails without the bug too")
        print(f"    caught by seed {seed}: {failure}")
        return
    sys.exit(f"    not caught in {PATIENCE} seeds")


main()
