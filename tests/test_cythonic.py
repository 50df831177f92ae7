"""A module behaves the same compiled as interpreted, or the generator of its .pxd refuses it."""

import ast
import os
import subprocess
import sys
from textwrap import dedent

import pytest

from harness.ctl import ROOT
from tools.cythonic import MARK, Project, Refusal, stage

NUMBERS = """
    import enum
    from typing import Final

    class Colour(enum.IntEnum):
        RED = 1

    BITS: Final = 40
    WIDE: Final = 1 << BITS
    LEAST: Final = -7
    RED: Final = Colour.RED
"""
PARTS = """
    from __future__ import annotations
    from typing import Final
    from sample.numbers import BITS, LEAST, RED, WIDE

    LIMIT: Final = 10
    TWICE: Final = 2 * WIDE
    SHARED: Final = LIMIT + 1

    def shadow(LIMIT: int) -> int:
        return LIMIT

    def shadow_locally() -> int:
        WIDE = 3
        return WIDE

    def constants(n: int = LIMIT) -> list[object]:
        return [n, TWICE, n << BITS, n - LEAST, LEAST // 2, LEAST % 4, LIMIT / 4, RED, n in (LIMIT, BITS)]

    class Counter:
        def __init__(self) -> None:
            self.n = 5
            self.n = 0
            self.done = False
            self.share: float = 0.5
            self.next: Counter | None = None

        def add(self, step: int) -> None:
            if not step:
                return
            self.n += self._scale(step)

        def callback(self) -> object:
            return self._reset

        def _scale(self, step: int) -> int:
            return step

        def _reset(self) -> None:
            self.n = -1
"""
WHOLE = """
    from __future__ import annotations
    from sample.parts import SHARED, Counter, shadow

    class Doubler(Counter):
        def __init__(self, start: int) -> None:
            super().__init__()
            self.n = start + shadow(SHARED)

        def _scale(self, step: int) -> int:
            return 2 * step

    def count(counter: Counter, steps: list[int]) -> int:
        step: int
        for step in steps:
            counter.add(step)
        return counter.n

    def total(counters: list[Counter]) -> int:
        return sum(counter.n for counter in counters)
"""
PROGRAM = """
    from sample import parts, whole

    class Tripler(parts.Counter):
        def _scale(self, step):
            return 3 * step

    print(parts.__file__.endswith(".py"))
    print(parts.shadow(3), parts.shadow_locally(), parts.constants(), parts.constants(n=-2), parts.SHARED)
    counter = parts.Counter()
    print(counter.n, counter.done, counter.share, counter.next, counter.add(0), counter.add(4), counter.n)
    counter.__init__()
    print(counter.n, counter.callback()(), whole.count(counter, []))
    counters = [parts.Counter(), whole.Doubler(1), Tripler()]
    print([whole.count(each, [1, 2]) for each in counters], whole.total(counters))
"""
BUILD = """
    from Cython.Build import cythonize
    from setuptools import setup
    from setup import DIRECTIVES

    modules = cythonize(["sample/parts.py", "sample/whole.py"], compiler_directives=DIRECTIVES)
    setup(ext_modules=modules, packages=[], script_args=["build_ext", "--inplace"])
"""


def write(root, **modules):
    (root / "sample").mkdir(parents=True, exist_ok=True)
    for name, text in modules.items():
        (root / f"sample/{name}.py").write_text(MARK * (name != "numbers") + dedent(text))
    return root


def run(program, cwd):
    env = os.environ | {"CFLAGS": "-O0 -g0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", dedent(program)], cwd=cwd, env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode().splitlines()


@pytest.mark.slow
def test_compiled_code_does_what_interpreted_code_does(tmp_path):
    source = write(tmp_path / "source", numbers=NUMBERS, parts=PARTS, whole=WHOLE)
    stage([source], tmp_path / "built")
    run(BUILD, write(tmp_path / "built", numbers=NUMBERS))
    interpreted, compiled = run(PROGRAM, source), run(PROGRAM, tmp_path / "built")
    assert (interpreted[0], compiled[0]) == ("True", "False")
    assert compiled[1:] == interpreted[1:]


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("class A:\n    n: int = 5", 3, "has no defaults"),
        ("class A:\n    n: int = 0", 3, "has no defaults"),
        ("class A:\n    n = 5", 3, "has no defaults"),
        ("class A:\n    def f(self) -> None:\n        self.n = 1", 4, "`self.n` is neither"),
        ("@final\nclass A:\n    pass", 3, "remove `@final`"),
        ("def f(n: int) -> int:\n    return 1 << n", 3, "C would not"),
        ("def f(n: int) -> int:\n    return 2**n", 3, "C would not"),
        ("N: Final = 40\ndef f() -> int:\n    return 1 << N", 4, "C would not"),
        ("N: Final = 1\ndef f() -> None:\n    global N\n    N = 2", 4, "a `Final` cannot"),
        ("def f(lock) -> None:\n    with lock:\n        pass", 3, "`with` would crash"),
        ("def f(g):\n    try:\n        g()\n    except OSError:\n        return g()", 5, "would crash"),
    ],
)
def test_what_would_change_its_meaning_is_refused(tmp_path, text, line, reason):
    with pytest.raises(Refusal, match=f"sample/bad.py:{line}: .*{reason}"):
        stage([write(tmp_path / "source", bad="\n" + text)], tmp_path / "built")


@pytest.mark.slow
def test_cython_is_given_the_product_as_it_is_written(tmp_path):
    roots = [ROOT / "fabric", ROOT / "daemon", ROOT / "client"]
    copies = stage(roots, tmp_path)
    assert "fabricd.pump" in copies
    for copy in copies.values():
        (original,) = filter(os.path.exists, (root / copy.relative_to(tmp_path) for root in roots))
        assert copy.read_bytes() == original.read_bytes()


def nodes_of(*folders):
    for folder in folders:
        for path in [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.pyi")]:
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


@pytest.mark.slow
def test_no_test_imports_a_constant_that_compiling_hides():
    project = Project([ROOT / "fabric", ROOT / "daemon", ROOT / "client"])
    hidden = [
        f"{path}: {alias.name}"
        for path, node in nodes_of("tests", "benchmarks")
        if isinstance(node, ast.ImportFrom) and (module := project.module(node.module)) and module.compiled
        for alias in node.names
        if alias.name in module.finals and not module.is_shared(alias.name)
    ]
    assert hidden == []


@pytest.mark.slow
def test_no_lone_parameter_of_a_compiled_function_is_passed_by_name():
    lone = set()
    for path, node in nodes_of("fabric", "daemon"):
        if isinstance(node, ast.FunctionDef) and not node.args.defaults:
            names = [arg.arg for arg in node.args.args if arg.arg != "self"]
            if len(names) == 1 and (path.suffix == ".pyi" or path.read_text().startswith(MARK)):
                lone.add((node.name, *names))
    named = [
        f"{path}:{node.lineno}"
        for path, node in nodes_of("fabric", "daemon", "client", "tests", "benchmarks")
        if isinstance(node, ast.Call) and not node.args and len(node.keywords) == 1
        if (ast.unparse(node.func).rpartition(".")[2], node.keywords[0].arg) in lone
    ]
    assert lone and named == []
