"""Compiles the per-message modules and the libfabric provider. All other packaging is in pyproject.toml."""

import copy
import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOTS = [Path("fabric"), Path("daemon"), Path("client")]
LIBRARY = Path("client/libnf")
PROVIDER = Path("client/provider")
PROVIDER_NAME = "libnodefabric-fi"  # libfabric loads the files that end in -fi.so
ATTACHING = ("attachment", "control", "launcher", "membership", "process", "rank")
# Besides `core`, which has all of the client library, these have some of its files.
BINDINGS = {
    "nodefabric._libnf.attaching": ("base/msgpack.c", *(f"control/{name}.c" for name in ATTACHING)),
    "fabric_core.crypto.cipher": ("base/cipher.c",),
    "fabric_core.native.system": ("base/time_slice.c",),
}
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
    "nodefabric._endpoint.blocking",
    "nodefabric.MPI._shortcuts",
)
# These spend their time in calls to CPython, where more than -Og buys little and takes much longer.
PYTHONIC = ("nodefabric._collectives.", "nodefabric.MPI.", "fabricd.rails.verbs.", "fabric_core.rc.")
CALLED_BY_HOTTEST = ("nodefabric.MPI._operations", "nodefabric.MPI._specs")
INTERNAL = ("fabric_core.", "fabricd.")
SANITIZED = "-fsanitize" in os.environ.get("CFLAGS", "")
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False, "infer_types": True}


def flags(name: str, source: Path) -> list[str]:
    """CFLAGS, when given, decides the optimisation. Of generated code, -O1 takes two thirds of -O2's time."""
    if "CFLAGS" in os.environ:
        return []
    hottest = source.suffix == ".pyx" or name.startswith(HOTTEST)
    pythonic = name.startswith(PYTHONIC) and name not in CALLED_BY_HOTTEST
    level = "-O2" if hottest else "-Og" if pythonic else "-O1"
    # The daemon's hot code reads no globals, and caching their look-ups makes a tenth of its size.
    uncached_globals = ["-DCYTHON_USE_DICT_VERSIONS=0"] if name.startswith(INTERNAL) else []
    return [level, "-g0", "-w", "-fno-plt", *uncached_globals]


def extension(name: str, source: Path) -> Extension:
    """A binding has the client library linked in."""
    files = ("*/*.c",) if name == "nodefabric._libnf.core" else BINDINGS.get(name, ())
    library = sorted(str(path) for pattern in files for path in LIBRARY.glob(pattern))
    return Extension(
        name,
        [str(source), *library],
        include_dirs=[str(LIBRARY)],
        depends=sorted(map(str, LIBRARY.rglob("*.h"))) if library else [],
        extra_compile_args=[*flags(name, source), "-fwrapv", "-D_GNU_SOURCE=1", "-fvisibility=hidden"],
    )


def compiles(source: str, *options: str) -> bool:
    compiler = [
        os.environ.get("CC") or sysconfig.get_config_var("CC"),
        *map(os.getenv, ("CFLAGS", "CPPFLAGS")),
    ]
    with tempfile.TemporaryDirectory() as folder:
        trial = [*shlex.split(" ".join(filter(None, compiler))), *options, "-xc", "-", "-o", f"{folder}/out"]
        return not subprocess.run(trial, input=source, text=True, capture_output=True).returncode


def provider() -> list[Extension]:
    """It needs libfabric's headers, and not the library. Without them, all else is built."""
    prefixes = filter(None, [os.environ.get("CONDA_PREFIX"), sys.base_prefix])
    flags = ["-D_GNU_SOURCE=1", *(f"-idirafter{prefix}/include" for prefix in prefixes)]
    if not compiles("#include <rdma/fi_tagged.h>", *flags, "-E"):
        print("libfabric's headers are missing, so MPI programs will have no provider", file=sys.stderr)
        return []
    # Python's own flags have -fwrapv, with which gcc makes a hop within a node 10 ns longer.
    tuning = [] if "CFLAGS" in os.environ else ["-O2", "-g0", "-fno-plt", "-fno-wrapv"]
    # A message passes through a dozen small files, so inlining across them shortens its way.
    if tuning and compiles("int main(void) { return 0; }", "-flto=auto"):
        tuning.append("-flto=auto")
    return [
        Extension(
            f"nodefabric.{PROVIDER_NAME}",
            sorted(map(str, [*PROVIDER.glob("*.c"), *LIBRARY.rglob("*.c")])),
            include_dirs=[str(LIBRARY)],
            depends=sorted(map(str, [*PROVIDER.glob("*.h"), *LIBRARY.rglob("*.h")])),
            libraries=["dl", "pthread"],
            extra_compile_args=[*flags, *tuning, "-fvisibility=hidden", "-fno-semantic-interposition"],
            # libfabric unloads its providers as the process exits, when our threads may still run.
            extra_link_args=[*tuning, f"-Wl,--version-script={PROVIDER}/exports.map", "-Wl,-z,nodelete"],
        )
    ]


class Build(build_ext):
    """The provider is no Python module, and no two users of the client library share object files."""

    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith(PROVIDER_NAME):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def _binaries(self) -> set[Path]:
        return {Path(self.get_ext_filename(ext.name)) for ext in self.extensions}

    def run(self) -> None:
        """A wheel takes all that is in `build_lib`, where an earlier build's files would hide today's."""
        sources = {path.relative_to(root) for root in ROOTS for path in root.rglob("*")}
        current = {name for name in sources if name.suffix != ".so"} | self._binaries()
        for package in {name.parts[0] for name in sources}:
            for path in list(Path(self.build_lib, package).rglob("*")):
                if path.is_file() and path.relative_to(self.build_lib) not in current:
                    path.unlink()
        super().run()

    def copy_extensions_to_source(self) -> None:
        """A module that is no longer compiled must not stay hidden behind its old binary."""
        suffix, current = sysconfig.get_config_var("EXT_SUFFIX"), self._binaries()
        for root in ROOTS:
            for binary in root.rglob(f"*{suffix}"):
                if binary.relative_to(root) not in current:
                    binary.unlink()
        super().copy_extensions_to_source()

    def build_extension(self, ext: Extension) -> None:
        builder = self
        if ext.name.endswith(PROVIDER_NAME) or ext.name in BINDINGS:
            builder = copy.copy(self)
            builder.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(builder, ext)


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


def compiled() -> list[Extension]:
    sources = runpy.run_path("tools/cythonic.py", run_name="cythonic")["stage"](ROOTS, STAGE)
    extensions = [extension(name, path) for name, path in sources.items()]
    internal = [each for each in extensions if each.name.startswith(INTERNAL)]
    sdk = [each for each in extensions if each not in internal]
    return translate(internal, public=False) + translate(sdk, public=True) + provider()


if __name__ == "__main__":
    setup(
        # `make build` compiles in place, and needs pip only for the metadata and the scripts.
        ext_modules=[] if os.environ.get("NODEFABRIC_METADATA_ONLY") else compiled(),
        cmdclass={"build_ext": Build},
        options={"build_ext": {"parallel": JOBS}},
    )
