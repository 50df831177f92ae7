"""Builds the client library apart from its binding: under the sanitizers, short of memory, or with a bug."""

import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "client/libnf"
TESTS = Path(__file__).parents[1] / "libnf"
STRICT = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{SOURCE}"]
SANITIZED = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHANCY = [str(TESTS / "chance.c"), "-Wl,--wrap=malloc,--wrap=calloc"]  # allocations fail when asked to


def build(target, *arguments, change=None, compiler="gcc"):
    """`change` is a path in the library, a passage that it has once, and what to compile instead."""
    root = SOURCE
    if change:
        name, right, wrong = change
        text = (SOURCE / name).read_text()
        assert text.count(right) == 1, f"{name} no longer has this once, so update its plant: {right}"
        root = shutil.copytree(SOURCE, target.with_name("changed"), dirs_exist_ok=True)
        (root / name).write_text(text.replace(right, wrong))
    command = [compiler, f"-I{root}", *STRICT, "-pthread", *root.rglob("*.c"), *arguments, "-o", target]
    subprocess.run(command, check=True)
    return target


def stand_in(folder, *arguments, change=None):
    """With this in LD_PRELOAD, the binding calls it and not its own copy."""
    return build(Path(folder, "libnf.so"), "-shared", "-fPIC", *arguments, change=change)
