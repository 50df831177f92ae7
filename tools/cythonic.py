"""Derives Cython's declarations from a module's type annotations, so that they are written once.

A module whose first line is `# compile: cython` is plain typed Python. `stage` copies it to the
build folder, line for line, and writes beside it the .pxd that makes it fast:

- A class with no base, or a compiled base, becomes an extension type. Its attributes are those
  annotated in the class body or assigned in `__init__`.
- `@final` makes calls direct, if the class overrides nothing.
- An `__init__` with no parameters runs as part of allocation, after its base's, and `Class()` then
  needs no Python call.
- Functions and methods become `cpdef`, unless they are decorated, special or hold a closure. A private
  one becomes `cdef` if the project only ever calls it, from compiled code and on `self`.
- One that returns nothing returns a C status, which Python sees as 0, if it is `cdef` or else internal and
  safe from being overridden.
- `int` is a signed 64-bit integer, `float` a double and `bool` a C truth value. An alias of one of
  them, or a union, stays a Python object.
- A local takes the type of its annotation, or else the one that Cython infers. In the other functions,
  such as generators, a parameter does so only if its type is a compiled class.
- A `Final` integer constant is replaced by its value wherever compiled code reads it.

Compiled modules may not import each other in a cycle. And `self.part.method()` only borrows `part`: if
the call could drop the last reference to it, take it into a local first.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

MARK = "# compile: cython"
# Only code that mypy checks calls these, and nobody asks them for their signatures.
INTERNAL = ("fabric_core.", "fabricd.", "nodefabric._engine", "nodefabric._loop", "nodefabric._progress")
LEAN = "# cython: binding=False, nonecheck=False"
WARY = "-fsanitize" in os.environ.get("CFLAGS", "")  # the fuzzers are to find what would be a stray access
FUTURE = "from __future__ import annotations"
BUILTINS = {"int": "int64_t", "float": "double", "bool": "bint", "list": "list", "dict": "dict", "set": "set"}
NUMBERS = ("int64_t", "double", "bint")
WIDE = 1 << 31  # Cython makes a Python object of a literal this large, so it gets a C name
CLOSURES = (ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.Yield, ast.YieldFrom)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Module:
    """What one module offers to compiled code, and the declarations of its own."""

    def __init__(self, name: str, path: Path, project: "Project") -> None:
        self.source = path.read_text()
        self.internal = name.startswith(INTERNAL)
        self.constants: dict[str, int] = {}
        self.classes: dict[str, set[str]] = {}  # each with its members, inherited ones too
        self.functions: set[str] = set()
        self.plain: set[str] = set()  # classes that are complete once allocated
        self._cimports: dict[ast.ImportFrom, list[ast.alias]] = {}
        if path.suffix == ".pxd":
            self.classes = {name: set() for name in re.findall(r"^cdef class (\w+)", self.source, re.M)}
            self.functions = set(re.findall(r"^cpdef [^(\n]*?(\w+)\(", self.source, re.M))
            return
        self._compiled = self.source.startswith(MARK)
        self._tree = ast.parse(self.source, path)
        self._exposed = project.exposed | {name for name, _ in _used_from_python(self._tree, self._compiled)}
        for node in self._tree.body:
            self._learn(node, project)
        self._with_status = set(self._find_with_status())

    def _learn(self, node: ast.stmt, project: "Project") -> None:
        match node:
            case ast.ImportFrom(module=str(name)) if (other := project.module(name)) is not None:
                for alias in node.names:
                    local = alias.asname or alias.name
                    if alias.name in other.constants:
                        self.constants[local] = other.constants[alias.name]
                    elif self._compiled and alias.name in other.classes:
                        self.classes[local] = other.classes[alias.name]
                        self.plain |= {local} if alias.name in other.plain else set()
                        self._cimports.setdefault(node, []).append(alias)
                    elif self._compiled and alias.name in other.functions:
                        self._cimports.setdefault(node, []).append(alias)
            case ast.AnnAssign(ast.Name(name), ast.Name("Final"), ast.expr() as value):
                parts = list(ast.walk(value))
                names = {part.id for part in parts if isinstance(part, ast.Name)}
                if names <= self.constants.keys() and not any(isinstance(part, ast.Call) for part in parts):
                    result = eval(ast.unparse(value), {}, self.constants)
                    if type(result) is int and abs(result) < 1 << 63:
                        self.constants[name] = result
            case ast.ClassDef() if self._compiled and self._is_extension(node):
                self.classes[node.name] = (
                    self._inherited(node) | self._attributes(node).keys() | _methods(node)
                )
                if _is_plain(node) and all(ast.unparse(base) in self.plain for base in node.bases):
                    self.plain.add(node.name)
            case ast.FunctionDef() if self._compiled and _is_direct(node):
                self.functions.add(node.name)

    def _inherited(self, node: ast.ClassDef) -> set[str]:
        return self.classes[ast.unparse(node.bases[0])] if node.bases else set()

    def _is_extension(self, node: ast.ClassDef) -> bool:
        decorators = {ast.unparse(decorator) for decorator in node.decorator_list}
        return decorators <= {"final"} and all(ast.unparse(base) in self.classes for base in node.bases)

    def _c_type(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.Name(name):
                return name if name in self.classes else BUILTINS.get(name, "object")
            case ast.Subscript(generic):
                return self._c_type(generic)
            case ast.BinOp(left, ast.BitOr(), ast.Constant(None)):
                inner = self._c_type(left)
                return "object" if inner in NUMBERS else inner
        return "object"

    def _attributes(self, node: ast.ClassDef) -> dict[str, ast.expr | None]:
        found: dict[str, ast.expr | None] = {}
        for member in node.body:
            match member:
                case ast.AnnAssign(ast.Name(name), annotation) if _is_field(member):
                    found[name] = annotation
                case ast.FunctionDef("__init__"):
                    given = {a.arg: a.annotation for a in member.args.args + member.args.kwonlyargs}
                    for step in ast.walk(member):
                        match step:
                            case ast.AnnAssign(ast.Attribute(ast.Name("self"), name), annotation):
                                found[name] = annotation
                            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
                                found.setdefault(name, self._annotation_of(value, given))
        return found

    def _annotation_of(self, value: ast.expr, parameters: dict[str, ast.expr | None]) -> ast.expr | None:
        match value:
            case ast.Constant(literal) | ast.UnaryOp(ast.USub(), ast.Constant(literal)):
                return ast.Name(type(literal).__name__)
            case ast.Name(name):
                return ast.Name("int") if name in self.constants else parameters.get(name)
            case ast.Call(ast.Name() as maker):
                return maker
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
                kinds = {self._c_type(self._annotation_of(side, parameters)) for side in (left, right)}
                return ast.Name("int") if kinds == {"int64_t"} else None
        return None

    def _locals(self, node: Function, parameters: Iterable[ast.arg] = ()) -> str:
        """The decorator that types its variables, if it has any."""
        types = {parameter.arg: self._c_type(parameter.annotation) for parameter in parameters}
        variables = {name: kind for name, kind in types.items() if kind in self.classes}
        for step in _own_nodes(node):
            match step:
                case ast.AnnAssign(ast.Name(name), annotation):
                    variables[name] = self._c_type(annotation)
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name(kind), [], [])) if kind in self.plain:
                    variables.setdefault(name, kind)
        return f"@cython.locals({', '.join(f'{k}={v}' for k, v in variables.items())})" if variables else ""

    def _is_hidden(self, node: ast.FunctionDef) -> bool:
        return node.name.startswith("_") and node.name not in self._exposed

    def _find_with_status(self) -> Iterator[ast.FunctionDef]:
        """The functions that spare their callers the counting of references to `None`."""
        for scope in (self._tree, *self._tree.body):
            if isinstance(scope, ast.ClassDef) and scope.name in self.classes:
                sealed, inherited = bool(scope.decorator_list), self._inherited(scope)
            elif isinstance(scope, ast.Module):
                sealed, inherited = True, set()
            else:
                continue
            for node in scope.body:
                match node:
                    case ast.FunctionDef(name, returns=ast.Constant(None)) if _is_direct(node):
                        if self._is_hidden(node) or (self.internal and sealed and name not in inherited):
                            yield node

    def _function(self, node: ast.FunctionDef, indent: str) -> Iterator[str]:
        if decorator := self._locals(node):
            yield indent + decorator
        required = len(node.args.args) - len(node.args.defaults)
        parameters = [
            "self"
            if arg.arg == "self"
            else f"{self._c_type(arg.annotation)} {arg.arg}{'=*' * (i >= required)}"
            for i, arg in enumerate(node.args.args)
        ]
        result = self._c_type(node.returns)
        failure = " except? -1" if result in NUMBERS else ""
        if node in self._with_status:
            result, failure = "int", " except -1"
        keyword = "cdef" if self._is_hidden(node) else "cpdef"
        yield f"{indent}{keyword} {result} {node.name}({', '.join(parameters)}){failure}"

    def _class(self, node: ast.ClassDef) -> Iterator[str]:
        base = ast.unparse(node.bases[0]) if node.bases else ""
        yield f"cdef class {node.name}({base}):" if base else f"cdef class {node.name}:"
        yield "    pass"
        for name, annotation in self._attributes(node).items():
            if name not in self._inherited(node):
                yield f"    cdef {'public ' * (name != '__weakref__')}{self._c_type(annotation)} {name}"
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and _is_direct(member):
                yield from self._function(member, "    ")

    def declarations(self) -> str:
        """The text of the module's .pxd."""
        lines = ["cimport cython", "from libc.stdint cimport int64_t"]
        for statement, aliases in self._cimports.items():
            lines.append(f"from {statement.module} cimport {', '.join(map(ast.unparse, aliases))}")
        for name, value in self.constants.items():
            if abs(value) >= WIDE:
                lines += ["cdef extern from *:", f'    int64_t _wide_{name} "({value}LL)"']
        for node in self._tree.body:
            if isinstance(node, ast.ClassDef) and node.name in self.classes:
                body = list(self._class(node))
                if node.decorator_list and not self._inherited(node) & _methods(node):
                    lines.append("@cython.final")
                lines += body if len(body) == 2 else body[:1] + body[2:]
            elif isinstance(node, ast.FunctionDef) and node.name in self.functions:
                lines += self._function(node, "")
        return "\n".join(lines) + "\n"

    def _rewrite(self, node: ast.AST) -> str | None:
        """What compiled code has in place of an expression."""
        match node:
            case ast.Name(name, ast.Load()) if name in self.constants:
                return f"_wide_{name}" if abs(self.constants[name]) >= WIDE else f"({self.constants[name]})"
            case ast.Call(ast.Name(name), [], []) if name in self.plain:
                return f"{name}.__new__({name})"
        return None

    def specialised(self) -> str:
        """The source with constants folded in, less what the .pxd takes over."""
        lines = self.source.encode().splitlines()
        expressions = [node for node in ast.walk(self._tree) if isinstance(node, ast.expr)]
        for node in sorted(expressions, key=lambda node: -node.col_offset):
            if (text := self._rewrite(node)) is not None:
                line = lines[node.lineno - 1]
                lines[node.lineno - 1] = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
        for step in (step for node in self._with_status for step in ast.walk(node)):
            if isinstance(step, ast.Return):
                if step.value is not None:
                    raise SyntaxError(f"`{ast.unparse(step)}` is in a function that returns nothing")
                lines[step.lineno - 1] = lines[step.lineno - 1].replace(b"return", b"return 0", 1)
        for kind in self._tree.body:
            if isinstance(kind, ast.ClassDef) and kind.name in self.classes:
                for decorator in kind.decorator_list:
                    lines[decorator.lineno - 1] = b""
                for field in filter(_is_field, kind.body):
                    lines[field.lineno - 1] = b"    pass"
                if kind.name in self.plain and (init := _initialiser(kind)):
                    lines[init.lineno - 1] = lines[init.lineno - 1].replace(b"__init__", b"__cinit__")
                    inherited = self._inherited(kind)
                    for step in init.body:
                        if _blanked(step) not in {None, *inherited}:
                            lines[step.lineno - 1] = b"        pass"
        self._type_the_rest(lines)
        for statement, aliases in self._cimports.items():
            rest = [alias for alias in statement.names if alias not in aliases]
            span = slice(statement.lineno - 1, statement.end_lineno)
            lines[span] = [b""] * len(lines[span])
            if rest:
                lines[span.start] = ast.unparse(ast.ImportFrom(statement.module, rest, 0)).encode()
        return b"\n".join(lines).decode().replace(FUTURE, f"{FUTURE}; import cython", 1) + "\n"

    def _type_the_rest(self, lines: list[bytes]) -> None:
        """Functions that the .pxd cannot declare get their decorator on the blank line above them."""
        for scope in ast.walk(self._tree):
            declares = scope is self._tree or (isinstance(scope, ast.ClassDef) and scope.name in self.classes)
            for node in ast.iter_child_nodes(scope):
                if isinstance(node, Function) and not (declares and _is_direct(node)):
                    decorator = self._locals(node, node.args.args)
                    if decorator and not lines[node.lineno - 2]:
                        lines[node.lineno - 2] = (" " * node.col_offset + decorator).encode()


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All that is inside a function, and not inside one that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Function):
            yield child
            yield from _own_nodes(child)


def _is_field(member: ast.stmt) -> bool:
    """An attribute declared in the class body, with no default or the one that allocation gives it."""
    return isinstance(member, ast.AnnAssign) and (
        member.value is None or ast.unparse(member.value) in ("0", "False", "None")
    )


def _blanked(step: ast.stmt) -> str | None:
    """The attribute, if any, that it sets to what allocation has given it."""
    match step:
        case ast.Assign([ast.Attribute(attr=name)], ast.Constant(0 | False | None)):
            return name
        case ast.AnnAssign(ast.Attribute(attr=name), _, ast.Constant(None)):
            return name
    return None


def _methods(node: ast.ClassDef) -> set[str]:
    return {member.name for member in node.body if isinstance(member, ast.FunctionDef) and _is_direct(member)}


def _used_from_python(tree: ast.Module, compiled: bool) -> Iterator[tuple[str, bool]]:
    """The names that only a Python object could stand behind, and whether each is bare or on `self`."""
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call) and compiled}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("self"), name) | ast.Name(name):
                if node not in called:
                    yield name, True
            case ast.Attribute(attr=name):
                yield name, False


def _used_from_afar(path: Path) -> set[str]:
    """Those of them that may be another module's."""
    text = path.read_text()
    tree = ast.parse(text, path)
    compiled = text.startswith(MARK)
    # An interpreted subclass's method may override a compiled one, which must then stay within its reach.
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and (compiled or not node.bases)]
    own = {node.name for scope in (tree, *classes) for node in scope.body if isinstance(node, Function)}
    uses = _used_from_python(tree, compiled)
    return {name for name, is_near in uses if not (is_near and name in own)}


def _initialiser(node: ast.ClassDef) -> ast.FunctionDef | None:
    return next((m for m in node.body if isinstance(m, ast.FunctionDef) and m.name == "__init__"), None)


def _is_plain(node: ast.ClassDef) -> bool:
    init = _initialiser(node)
    return init is None or (ast.unparse(init.args) == "self" and "super()" not in ast.unparse(init))


def _is_direct(node: Function) -> bool:
    """Whether compiled code can call the function without going through Python."""
    args = node.args
    fancy = node.decorator_list or args.vararg or args.kwarg or args.kwonlyargs or args.posonlyargs
    closes = any(isinstance(inner, CLOSURES) for step in node.body for inner in ast.walk(step))
    return not (fancy or closes or isinstance(node, ast.AsyncFunctionDef) or node.name.startswith("__"))


class Project:
    """The modules under the source roots, each read on first use."""

    def __init__(self, roots: list[Path]) -> None:
        self.paths = {
            ".".join(path.relative_to(root).with_suffix("").parts): path
            for root in roots
            for path in sorted([*root.rglob("*.py"), *root.rglob("*.pxd")])
        }
        sources = [path for path in self.paths.values() if path.suffix == ".py"]
        self.exposed = {name for path in sources for name in _used_from_afar(path)}
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules and name in self.paths:
            self._modules[name] = None  # interpreted modules may import each other in a cycle
            self._modules[name] = Module(name, self.paths[name], self)
        return self._modules.get(name)


def _write(path: Path, text: str) -> Path:
    """Leave an unchanged file alone, so that it is not compiled again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def stage(roots: list[Path], folder: Path) -> dict[str, Path]:
    """Lay out in `folder` all that Cython needs. Returns the source of each extension, by name."""
    project = Project(roots)
    sources = {}
    for name, path in project.paths.items():
        target = folder.joinpath(*name.split("."))
        text = path.read_text()
        if path.suffix == ".pxd":
            _write(target.with_suffix(".pxd"), text)
            sources[name] = _write(target.with_suffix(".pyx"), path.with_suffix(".pyx").read_text())
        elif text.startswith(MARK) and (module := project.module(name)):
            _write(target.with_suffix(".pxd"), module.declarations())
            directives = LEAN if module.internal and not WARY else MARK
            sources[name] = _write(
                target.with_suffix(".py"), module.specialised().replace(MARK, directives, 1)
            )
    for package in {
        parent for source in sources.values() for parent in source.relative_to(folder).parents[:-1]
    }:
        (folder / package / "__init__.py").open("a").close()
    return sources
