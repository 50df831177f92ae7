"""`python -m mpi4py PROGRAM`: runs the program, and ends the job at once if it exits with a failure."""

import os
import runpy
import sys

try:
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case [path, *arguments] if not path.startswith("-"):
            sys.argv = [path, *arguments]
            sys.path[0] = os.path.dirname(os.path.abspath(path))
            runpy.run_path(path, run_name="__main__")
        case _:
            print("usage: python -m mpi4py (FILE | -m MODULE | -c CODE) [ARGUMENT...]", file=sys.stderr)
            sys.exit(2)
except SystemExit as ending:
    if world := sys.modules.get("nodefabric.MPI._world"):  # to import it would be to join the job
        world.end_job_on_failing_exit(ending.code)
    raise
