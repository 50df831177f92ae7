"""Builds the client library apart from its binding: under the sanitizers, short of memory, or with a bug."""

import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "client/libnf"
TESTS = Path(__file__).parents[1] / "libnf"
STRICT = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{SOURCE}"]
SANITIZED = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHANCY = [str(TESTS / "chance.c"), "-Wl,--wrap=malloc,--wrap=calloc"]  # allocations fail when asked to


def build(target, *arguments, change=None, compiler="gcc"):
    """`change` is a path in the library, a passage that it has once, and what to compile instead."""
    sources = {str(path.relative_to(SOURCE)): path for path in SOURCE.rglob("*.c")}
    if change:
        name, right, wrong = change
        text = sources[name].read_text()
        assert text.count(right) == 1, f"{name} no longer has this once, so update its plant: {right}"
        sources[name] = target.with_name(Path(name).name)
        sources[name].write_text(text.replace(right, wrong))
    subprocess.run([compiler, *STRICT, "-pthread", *sources.values(), *arguments, "-o", target], check=True)
    return target


def stand_in(folder, *arguments, change=None):
    """With this in LD_PRELOAD, the binding calls it and not its own copy."""
    return build(Path(folder, "libnf.so"), "-shared", "-fPIC", *arguments, change=change)
