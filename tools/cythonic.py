"""Writes the .pxd of each module whose first line is `# compile: cython`, from its type annotations.

Cython compiles the module's source unchanged, so it also runs, more slowly, as plain Python. The rules:

- `int` is a signed 64-bit integer that wraps, `float` a double and `bool` a C truth value. An alias of
  one, or a union, stays a Python object. `list`, `dict` and `set` admit no subclass.
- In a function that is called in C, a local has the type of its annotation. Cython infers the others.
  In any other function, `__init__` too, parameters stay Python objects: move hot work out of it.
- An undecorated class with no base, or a compiled base, becomes an extension type. Its attributes are
  those that `__init__` assigns, and those that its body annotates, with no default. One of the latter is 0
  or None until it is assigned. The class is final, with direct calls, unless a module subclasses it or a
  package exports it; Python can then only read its private attributes. Cython does not accept `@final`.
- An attribute needs an annotation to be fast, unless it is set to a parameter, a number or a new object.
- A function is called in C unless it is decorated, special, `async` or a generator, holds a closure or
  a generator expression, or has starred or keyword-only parameters. A private one that is only ever
  called, by its own module, is hidden from Python. Patching any of them does not reach compiled callers.
- A `Final` that the module imports is a C constant, or a C variable if it is no integer. So is one of its
  own, which Python then cannot see, unless another module imports it or `__all__` lists it: that one
  stays a slow global. So keep shared constants in modules that are not compiled.
- In the SDK, a float that is given for an `int` raises `TypeError`. Elsewhere it is rounded.
- Outside the SDK, a function of one parameter takes it only by position.
- Compiled modules may not import each other in a cycle.
- `self.part.method()` only borrows `part`. If the call could drop its last reference, take a local first.
- There is no `with`, and no `return` in a handler, unless the handler only returns a literal. Cython's code
  for them crashes when memory is so short that the exception has no traceback. This holds in .pyx files too.

What cannot be declared without changing its meaning is refused, with the file, the line and the reason.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

MARK = "# compile: cython"
SDK = "nodefabric."
BUILTINS = {"int": "int64_t", "float": "double", "bool": "bint", "list": "list", "dict": "dict", "set": "set"}
NUMBERS = ("int64_t", "double", "bint")
ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp)
CLOSURES = (ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.Yield, ast.YieldFrom)


class Refusal(Exception):
    """The module breaks a rule."""


class Module:
    """What one module offers to compiled code, and in `pxd` its own declarations."""

    def __init__(self, path: Path, project: "Project") -> None:
        self.path = path
        self.project = project
        self.finals: dict[str, int | ast.expr] = {}  # an integer's value, or else the annotation
        self.classes: dict[str, set[str]] = {}  # each with its members, inherited ones too
        self.functions: set[str] = set()
        self.pxd = ["cimport cython", "from libc.stdint cimport int64_t"]
        self._globals: dict[str, object] = {}  # the `Final`s that stay Python objects
        text = path.read_text()
        self.compiled = text.startswith(MARK)
        if path.suffix == ".pxd":
            for name, body in re.findall(r"^cdef class (\w+).*\n((?:[ \n].*\n?)*)", text, re.M):
                self.classes[name] = set(
                    re.findall(r"\w+", re.sub(r"\(.*|#.*|^ {8}.*", "", body, flags=re.M))
                )
            self.functions = set(re.findall(r"^cpdef [^(\n]*?(\w+)\(", text, re.M))
            return
        self.tree = project.trees[path]
        for node in self.tree.body:
            self._learn(node)
        if self.compiled:
            for node in self.tree.body:
                self._declare(node)

    def _refuse(self, node: ast.stmt | ast.expr | ast.ExceptHandler, reason: str) -> Refusal:
        return Refusal(f"{self.path}:{node.lineno}: {reason}")

    def _learn(self, node: ast.stmt) -> None:
        match node:
            case ast.ImportFrom(str(source), aliases) if other := self.project.module(source):
                for alias in aliases:
                    local = alias.asname or alias.name
                    if alias.name in other.finals:
                        self.finals[local] = other.finals[alias.name]
                    elif self.compiled and alias.name in other.classes.keys() | other.functions:
                        self.pxd.append(f"from {source} cimport {ast.unparse(alias)}")
                        if alias.name in other.classes:
                            self.classes[local] = other.classes[alias.name]
            case ast.AnnAssign(ast.Name(name), kind, ast.expr() as value) if "Final" in ast.unparse(kind):
                number = _integer(value, self.finals)
                self.finals[name] = getattr(kind, "slice", kind) if number is None else number
            case ast.ClassDef(name, bases) if self.compiled and all(
                ast.unparse(b) in self.classes for b in bases
            ):
                if "final" in map(ast.unparse, node.decorator_list):
                    raise self._refuse(node, "remove `@final`: a class that has no subclass is final anyway")
                if not node.decorator_list:
                    self.classes[name] = (
                        self._inherited(node) | self._attributes(node).keys() | _methods(node)
                    )
            case ast.FunctionDef(name) if self.compiled and _is_direct(node):
                self.functions.add(name)

    def _declare(self, node: ast.stmt) -> None:
        match node:
            case ast.ImportFrom(_, aliases):
                for name in sorted({alias.asname or alias.name for alias in aliases} & self.finals.keys()):
                    self._variable(name)
            case ast.AnnAssign(ast.Name(name)) if name in self.finals and self.is_shared(name):
                self._globals[name] = self.finals[name]
            case ast.AnnAssign(ast.Name(name)) if name in self.finals:
                self._variable(name)
                if isinstance(self.finals[name], int):
                    return
            case ast.ClassDef(name) if name in self.classes:
                self.pxd += self._class(node)
            case ast.FunctionDef(name) if name in self.functions:
                self.pxd += self._function(node, "")
        for part in ast.walk(node):
            match part:
                case ast.BinOp(left, ast.LShift() | ast.Pow(), right) if _integer(left, {}):
                    if _integer(right, self._globals) is None:
                        raise self._refuse(part, "C would not do this in 64-bit integers: shift a variable")
                case ast.Global(names) if self.finals.keys() & names:
                    raise self._refuse(part, "a `Final` cannot be assigned again")
                case ast.With() | ast.AsyncWith():
                    raise self._refuse(part, "`with` would crash without memory: use `try` and `finally`")
                case ast.ExceptHandler(name=None, body=[ast.Return(None | ast.Constant())]):
                    pass  # Cython never fetches this exception
                case ast.ExceptHandler() if any(isinstance(step, ast.Return) for step in ast.walk(part)):
                    raise self._refuse(part, "this handler would crash without memory: `return` after it")

    def is_shared(self, name: str) -> bool:
        return bool({(self.project.names[self.path], name), ("", name)} & self.project.shared)

    def _variable(self, name: str) -> None:
        value = self.finals[name]
        if isinstance(value, int):  # a compound literal: C folds it, and lets the source assign to it
            self.pxd += ["cdef extern from *:", f'    int64_t {name} "((int64_t){{{value}}})"']
        else:
            self.pxd.append(f"cdef {self._c_type(value)} {name}")

    def _inherited(self, node: ast.ClassDef) -> set[str]:
        return self.classes[ast.unparse(node.bases[0])] if node.bases else set()

    def _c_type(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.Name(name):
                return name if name in self.classes else BUILTINS.get(name, "object")
            case ast.Subscript(generic):
                return self._c_type(generic)
            case ast.BinOp(left, ast.BitOr(), ast.Constant(None)) if self._c_type(left) not in NUMBERS:
                return self._c_type(left)
        return "object"

    def _attributes(self, node: ast.ClassDef) -> dict[str, ast.expr | None]:
        """What `__init__` assigns, each with its annotation or one that its value implies."""
        fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
        found: dict[str, ast.expr | None] = {ast.unparse(field.target): field.annotation for field in fields}
        for init in (m for m in node.body if isinstance(m, ast.FunctionDef) and m.name == "__init__"):
            given = {a.arg: a.annotation for a in init.args.args + init.args.kwonlyargs}
            for step in ast.walk(init):
                match step:
                    case ast.AnnAssign(ast.Attribute(ast.Name("self"), name), annotation):
                        found[name] = annotation
                    case ast.Assign(targets, value):
                        for name in (
                            t.attr for t in targets if _is_on_self(t) and isinstance(t, ast.Attribute)
                        ):
                            found.setdefault(name, self._implied(value, given))
        return found

    def _implied(self, value: ast.expr, parameters: dict[str, ast.expr | None]) -> ast.expr | None:
        match value:
            case ast.Name(name) if name in parameters:
                return parameters[name]
            case ast.Constant(literal):
                return ast.Name(type(literal).__name__)
            case ast.Call(ast.Name() as maker):
                return maker
        known = {name: 1 if self._c_type(kind) == "int64_t" else None for name, kind in parameters.items()}
        return None if _integer(value, self.finals | known) is None else ast.Name("int")

    def _class(self, node: ast.ClassDef) -> Iterator[str]:
        inherited, attributes = self._inherited(node), self._attributes(node)
        sealed = node.name not in self.project.bases
        if sealed and not inherited & _methods(node):  # Cython lets no final class override
            yield "@cython.final"
        yield f"cdef class {node.name}({ast.unparse(node.bases[0]) if node.bases else 'object'}):"
        for name in (name for name in attributes if name not in inherited):
            private = name.startswith("_") and sealed and ("", name) not in self.project.shared
            access = "" if name == "__weakref__" else "readonly " if private else "public "
            yield f"    cdef {access}{self._c_type(attributes[name])} {name}"
        for member in node.body:
            match member:
                case ast.AnnAssign(value=ast.expr()) | ast.Assign():
                    raise self._refuse(member, "an extension type has no defaults: assign it in `__init__`")
                case ast.FunctionDef() if _is_direct(member):
                    yield from self._function(member, "    ", member.name in inherited or not sealed)
        known = self.classes[node.name] | {m.name for m in node.body if isinstance(m, ast.FunctionDef)}
        for part in ast.walk(node):
            match part:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) if name not in known:
                    raise self._refuse(part, f"`self.{name}` is neither annotated nor assigned in `__init__`")
        if not attributes.keys() - inherited and not _methods(node):
            yield "    pass"

    def _function(self, node: ast.FunctionDef, indent: str, virtual: bool = False) -> Iterator[str]:
        steps = [step for step in ast.walk(node) if isinstance(step, ast.AnnAssign)]
        variables = {s.target.id: self._c_type(s.annotation) for s in steps if isinstance(s.target, ast.Name)}
        if variables:
            yield f"{indent}@cython.locals({', '.join(f'{k}={v}' for k, v in variables.items())})"
        required = len(node.args.args) - len(node.args.defaults)
        parameters = [
            a.arg if indent and not i else f"{self._c_type(a.annotation)} {a.arg}{'=*' * (i >= required)}"
            for i, a in enumerate(node.args.args)
        ]
        hidden = node.name.startswith("_") and not virtual and not self.is_shared(node.name)
        if hidden and indent:
            yield f"{indent}@cython.final"
        result = self._c_type(node.returns)
        failure = " except? -1" if result in NUMBERS else ""
        keyword = "cdef" if hidden else "cpdef"
        yield f"{indent}{keyword} {result} {node.name}({', '.join(parameters)}){failure}"


def _integer(value: ast.expr, known: Mapping[str, object]) -> int | None:
    """The value of arithmetic on literals and known names, if it is an integer that C can hold."""
    for part in ast.walk(value):
        is_known = isinstance(part, ast.Name) and isinstance(known.get(part.id), int)
        if isinstance(part, ast.expr) and not (is_known or isinstance(part, ARITHMETIC)):
            return None
    try:
        result = eval(ast.unparse(value), {}, known)
    except ArithmeticError:
        return None
    return result if type(result) is int and abs(result) < 1 << 63 else None


def _is_on_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def _methods(node: ast.ClassDef) -> set[str]:
    return {member.name for member in node.body if isinstance(member, ast.FunctionDef) and _is_direct(member)}


def _is_direct(node: ast.FunctionDef) -> bool:
    args = node.args
    fancy = node.decorator_list or args.vararg or args.kwarg or args.kwonlyargs or args.posonlyargs
    closes = any(isinstance(inner, CLOSURES) for step in node.body for inner in ast.walk(step))
    return not (fancy or closes or node.name.startswith("__"))


class Project:
    """The modules under the source roots, and what each needs of the others."""

    def __init__(self, roots: list[Path]) -> None:
        self.names = {
            path: ".".join(path.relative_to(root).with_suffix("").parts)
            for root in roots
            for path in sorted([*root.rglob("*.py"), *root.rglob("*.pxd")])
        }
        self.trees = {path: ast.parse(path.read_text(), path) for path in self.names if path.suffix == ".py"}
        self.bases: set[str] = set()  # classes that are, or may be, subclassed
        self.shared: set[tuple[str, str]] = set()  # module ("" for any) and name of what Python must see
        self._paths = {name: path for path, name in self.names.items()}
        self._modules: dict[str, Module | None] = {}
        for path, tree in self.trees.items():
            self._survey(path, tree)

    def _survey(self, path: Path, tree: ast.Module) -> None:
        called = set()
        for node in ast.walk(tree):  # meets a call before its parts
            match node:
                case ast.Call(function):
                    called.add(function)
                case ast.ClassDef(_, bases):
                    self.bases |= {ast.unparse(base).rpartition(".")[2] for base in bases}
                case ast.ImportFrom(str(source), aliases):
                    self.shared |= {(source, alias.name) for alias in aliases}
                    self.bases |= {alias.name for alias in aliases if path.stem == "__init__" or alias.asname}
                case ast.Assign([ast.Name("__all__")], names):
                    self.shared |= {(self.names[path], name) for name in ast.literal_eval(names)}
                case ast.Attribute(attr=name) if not _is_on_self(node):
                    self.shared.add(("", name))
                case ast.Attribute(attr=name) | ast.Name(name) if node not in called and not name.isupper():
                    self.shared.add((self.names[path], name))

    def module(self, name: str) -> Module | None:
        if name not in self._modules and name in self._paths:
            self._modules[name] = None  # interpreted modules may import each other in a cycle
            self._modules[name] = Module(self._paths[name], self)
        return self._modules.get(name)


def _write(path: Path, content: bytes) -> Path:
    """Leave an unchanged file alone, so that it is not compiled again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
    return path


def stage(roots: list[Path], folder: Path) -> dict[str, Path]:
    """Copy each extension's source to `folder`, beside its .pxd. Returns the copies, by module name."""
    project = Project(roots)
    copies = {}
    for path, name in project.names.items():
        if path.suffix == ".pxd":
            source, pxd = path.with_suffix(".pyx"), path.read_text()
        elif (module := project.module(name)) and module.compiled:
            source, pxd = path, "\n".join(module.pxd) + "\n"
            if name.startswith(SDK):  # Cython rounds a float to fit any integer type but this one
                pxd = re.sub(r"(?<!cimport )\bint64_t\b", "Py_ssize_t", pxd)
        else:
            continue
        target = folder.joinpath(*name.split("."))
        _write(target.with_suffix(".pxd"), pxd.encode())
        copies[name] = _write(target.with_suffix(source.suffix), source.read_bytes())
        for package in target.relative_to(folder).parents[:-1]:
            _write(folder / package / "__init__.py", b"")
    return copies
