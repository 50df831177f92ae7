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
# CFLAGS, when given, decides the optimisation: -O0 builds several times faster.
FLAGS = ["-fwrapv"] if "CFLAGS" in os.environ else ["-fwrapv", "-O2", "-g0", "-fno-plt"]
SANITIZED = "-fsanitize" in os.environ.get("CFLAGS", "")
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False, "infer_types": True}


def extension(name: str, source: Path) -> Extension:
    """The binding has the client library linked in."""
    library = sorted(map(str, LIBRARY.glob("*.c"))) if name == "nodefabric._core" else []
    return Extension(
        name,
        [str(source), *library],
        include_dirs=[str(LIBRARY)],
        depends=sorted(map(str, LIBRARY.glob("*.h"))) if library else [],
        extra_compile_args=[*FLAGS, "-D_GNU_SOURCE=1", "-fvisibility=hidden"],
    )


def translate(extensions: list[Extension], public: bool) -> list[Extension]:
    """Only what users call needs signatures and checks for None: mypy has checked the other callers."""
    return cythonize(
        extensions,
        include_path=[str(STAGE)],
        compiler_directives={**DIRECTIVES, "binding": public, "nonecheck": public or SANITIZED},
        cache=os.environ.get("CYTHON_CACHE_DIR"),
        nthreads=JOBS,
        quiet=True,
    )


if __name__ == "__main__":
    sources = runpy.run_path("tools/cythonic.py", run_name="cythonic")["stage"](ROOTS, STAGE)
    extensions = [extension(name, path) for name, path in sources.items()]
    sdk = [extension for extension in extensions if extension.name.startswith("nodefabric.")]
    daemon = [extension for extension in extensions if extension not in sdk]
    setup(
        ext_modules=translate(daemon, public=False) + translate(sdk, public=True),
        options={"build_ext": {"parallel": JOBS}},
    )
