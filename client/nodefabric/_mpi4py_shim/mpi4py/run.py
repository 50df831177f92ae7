"""mpi4py's own `run`, except for `--mpi-library`, which would ask the dynamic linker for an MPI library."""

import sys

from ._installed import load

_run = load("mpi4py.run")
run_command_line, set_abort_status = _run.run_command_line, _run.set_abort_status


def main() -> None:
    if sys.argv[1:2] in (["--mpi-library"], ["-mpi-library"]):
        from nodefabric._libnf import core

        print(core.__file__)
    else:
        _run.main()


if __name__ == "__main__":
    main()
