"""Compiles the modules on the per-message path. All other packaging is in pyproject.toml."""

import os
import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

ROOTS = [Path("fabric"), Path("daemon"), Path("client")]
LIBRARY = Path("client/libnf")
STAGE = Path("build/cython")
JOBS = len(os.sched_getaffinity(0))
# Every small message runs through these, and takes 5% fewer instructions for -O2 than for -O1.
HOTTEST = (
    "fabric_core.wire.",
    "fabric_core.trunk.",
    "fabric_core.ring.",
    "fabric_core.crypto.",
    "fabricd.pump",
    "fabricd.rails.tcp",
)
# These spend their time in calls to CPython, where more than -Og buys little and takes much longer.
PYTHONIC = ("nodefabric._collectives.", "nodefabric.MPI.", "fabricd.rails.verbs.", "fabric_core.rc.")
INTERNAL = ("fabric_core.", "fabricd.")
SANITIZED = "-fsanitize" in os.environ.get("CFLAGS", "")
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False, "infer_types": True}


def flags(name: str, source: Path) -> list[str]:
    """CFLAGS, when given, decides the optimisation. Of generated code, -O1 takes two thirds of -O2's time."""
    if "CFLAGS" in os.environ:
        return []
    hottest = source.suffix == ".pyx" or name.startswith(HOTTEST)
    level = "-O2" if hottest else "-Og" if name.startswith(PYTHONIC) else "-O1"
    # The daemon's hot code reads no globals, and caching their look-ups makes a tenth of its size.
    uncached_globals = ["-DCYTHON_USE_DICT_VERSIONS=0"] if name.startswith(INTERNAL) else []
    return [level, "-g0", "-w", "-fno-plt", *uncached_globals]


def extension(name: str, source: Path) -> Extension:
    """The binding has the client library linked in."""
    library = sorted(map(str, LIBRARY.glob("*.c"))) if name == "nodefabric._core" else []
    return Extension(
        name,
        [str(source), *library],
        include_dirs=[str(LIBRARY)],
        depends=sorted(map(str, LIBRARY.glob("*.h"))) if library else [],
        extra_compile_args=[*flags(name, source), "-fwrapv", "-D_GNU_SOURCE=1", "-fvisibility=hidden"],
    )


def translate(extensions: list[Extension], public: bool) -> list[Extension]:
    """Only what users call needs signatures and checks for None: mypy has checked the other callers."""
    return cythonize(
        extensions,
        include_path=[str(STAGE)],
        compiler_directives={
            **DIRECTIVES,
            "binding": public,
            "always_allow_keywords": public,
            "nonecheck": public or SANITIZED,
        },
        cache=os.environ.get("CYTHON_CACHE_DIR"),
        nthreads=JOBS,
        quiet=True,
    )


if __name__ == "__main__":
    sources = runpy.run_path("tools/cythonic.py", run_name="cythonic")["stage"](ROOTS, STAGE)
    extensions = [extension(name, path) for name, path in sources.items()]
    internal = [each for each in extensions if each.name.startswith(INTERNAL)]
    sdk = [each for each in extensions if each not in internal]
    setup(
        ext_modules=translate(internal, public=False) + translate(sdk, public=True),
        options={"build_ext": {"parallel": JOBS}},
    )
