"""Runs the fuzzers: `python -m fuzz --help`, in this folder's parent."""

import itertools
import time
from random import Random

import click

from fuzz.targets import TARGETS


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=120.0, help="Of CPU time, shared among the targets.")
@click.option("--first", default=0, help="The first seed.")
def main(names, seconds, first):
    """Feed bad input to each parser (or those of NAMES), one seed after another, until one fails."""
    for name in names or TARGETS:
        end = time.process_time() + seconds / len(names or TARGETS)
        for seed in itertools.count(first):
            try:
                TARGETS[name][0](Random(seed))
            except Exception as error:
                error.add_note(f"To repeat: python -m fuzz {name} --first {seed} --seconds 0")
                raise
            if time.process_time() >= end:
                break
        print(f"{name}: {seed - first + 1} seeds passed", flush=True)


main()
