"""Runs fabricctl as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
FABRICCTL = (sys.executable, "-m", "fabricctl")


def environment(**more):
    """Ours, without whatever would lead to a daemon or a job that the test did not make."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("FABRIC_", "SLURM_"))}
    return ours | more


def fabricctl(*arguments, prefix=(), env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 120, "input": ""} | options
    return subprocess.run(
        [*prefix, *FABRICCTL, *map(str, arguments)], env=environment(**env or {}), **options
    )


def python(source):
    return sys.executable, "-c", source


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
