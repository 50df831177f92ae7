"""Finds the measurements and takes those that are asked for."""

import ast
import importlib
import json
import os
import platform
import re
import sys
import time
import traceback
from pathlib import Path

import click

from benchmarks.kit.report import Report, Unavailable, UnknownPart

MEASUREMENTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}


def describe(name: str) -> str:
    docstring = ast.get_docstring(ast.parse(MEASUREMENTS[name].read_text())) or ""
    return docstring.partition("\n")[0]


def describe_machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    # A virtual machine may give only the brand as its name, and Arm gives no name.
    model = [f"{key} {cpu[key]}" for key in ("cpu family", "model", "CPU part") if key in cpu]
    return (
        f"{cpu.get('model name', platform.machine())} ({', '.join(model)}), "
        f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}, Python {platform.python_version()}"
    )


def take(name: str, report: Report) -> bool:
    """Take one measurement. False means that it broke or missed a goal."""
    print(f"{name}: {describe(name)}", flush=True)
    began = time.monotonic()
    try:
        importlib.import_module(f"benchmarks.{name}").run(report)
    except Unavailable as reason:
        print(f"  not taken: {reason}")
    except UnknownPart as error:
        raise click.BadParameter(str(error), param_hint="--only") from None
    except Exception:
        traceback.print_exc()
        return False
    print(f"  took {time.monotonic() - began:.0f} s")
    return all(figure.met is not False for figure in report.figures)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MEASUREMENTS)), metavar="[NAME]...")
@click.option("--list", "only_list", is_flag=True, help="List the measurements.")
@click.option("--only", default="", metavar="PART,...", help="Of a measurement that has parts, only these.")
@click.option("--rounds", type=click.IntRange(1), help="Of full_nodes or one_sided. Default: 3.")
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Write the results to this file.")
@click.option("--plots", type=click.Path(file_okay=False, path_type=Path), help="Draw plots in this folder.")
def main(
    names: tuple[str, ...],
    only_list: bool,
    only: str,
    rounds: int | None,
    json_file: Path | None,
    plots: Path | None,
) -> None:
    """Measure nodefabric beside its peers. Exits with 1 if a goal is missed or a measurement breaks."""
    if only_list:
        for name in MEASUREMENTS:
            print(f"{name:<16} {describe(name)}")
        return
    machine = describe_machine()
    print(machine)
    print("Links are plain, except in the figures that say encrypted or name a setting.")
    reports = {
        name: Report(only=only.replace(",", " ").split(), rounds=rounds) for name in names or MEASUREMENTS
    }
    failed = [name for name, report in reports.items() if not take(name, report)]
    if json_file:
        results = {name: report.as_json() for name, report in reports.items()}
        json_file.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")
    if plots:
        from benchmarks.kit.plots import draw

        for report in reports.values():
            for plot in report.plots:
                print(f"drew {draw(plot, plots)}")
    if failed:
        sys.exit(f"short of a goal, or broken: {', '.join(failed)}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
