"""The client library's includes and calls point one way. This reads the source, and compiles nothing."""

import re
from graphlib import TopologicalSorter

from harness.libnf import SOURCE

# The layers that each layer may use. nf.h holds the types that all of them share with the library's users.
BELOW = {
    "base": set(),
    "control": {"base", "endpoint"},
    "state": {"base"},
    "direct_ring": {"base", "state"},
    "direct_link": {"base", "state"},
    "protocol": {"base", "state", "direct_ring", "direct_link"},
    "progress": {"base", "state", "direct_ring", "direct_link", "protocol"},
    "endpoint": {"base", "state", "direct_ring", "direct_link", "protocol", "progress"},
}
FILES = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.glob("*/*.[ch]")}
COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)
# The format puts only declarations and definitions at the start of a line.
SIGNATURE = r"^(?=\w)([^;{}=#]*?)\b(\w+)\((?!\()(?:[^;{}()]|\([^;{}()]*\))*\)"
DECLARATION = re.compile(SIGNATURE + ";", re.MULTILINE)
DEFINITION = re.compile(SIGNATURE + r" \{([^\n]*\}$|(?s:.*?)^\})", re.MULTILINE)


def layer(file):
    return file.split("/")[0]


def code(file):
    return COMMENT_OR_STRING.sub("", FILES[file])


def includes(file):
    return set(re.findall(r'^#include "(.+/.+)"', FILES[file], re.MULTILINE))


def functions(file):
    """The name of each function that the file defines, whether other files can call it, and its body."""
    for prefix, name, body in DEFINITION.findall(code(file)):
        yield name, file.endswith(".h") or not re.search("static|ALWAYS_INLINE", prefix), body


HOMES = {name: file for file in FILES for name, shared, _ in functions(file) if shared}


def uses(file):
    """Pairs of a function in the file, and one that other files can call and that its body names."""
    private = {name for name, shared, _ in functions(file) if not shared}
    for name, _, body in functions(file):
        for word in set(re.findall(r"(?<![\w.>])\w+", body)) & HOMES.keys() - private:
            yield name, word


def test_a_layer_includes_only_the_interfaces_of_the_layers_below_it():
    for file in FILES:
        for header in includes(file):
            other = layer(header)
            if other != layer(file):
                assert other in BELOW[layer(file)], f"{file} includes {header}"
                assert other == "base" or header == f"{other}/{other}.h", f"{file} includes {header}"


def test_a_layer_calls_only_the_layers_below_it():
    for file in FILES:
        for caller, callee in uses(file):
            allowed = BELOW[layer(file)] | {layer(file)}
            assert layer(HOMES[callee]) in allowed, f"{caller} in {file} calls {callee} in {HOMES[callee]}"


def test_a_function_is_declared_only_in_a_header_of_its_own_layer():
    declared = [(file, name) for file in FILES for prefix, name in DECLARATION.findall(code(file)) if prefix]
    assert ("protocol/protocol.h", "send_start") in declared
    for file, name in declared:
        assert file.endswith(".h") and layer(HOMES[name]) == layer(file), f"{file} declares {name}"


def test_no_files_include_or_call_each_other_in_a_circle():
    def node(file, function):
        """A header's inline functions are independent of each other, so each counts as a file."""
        return function if file.endswith(".h") else file

    calls = TopologicalSorter()
    for file in FILES:
        for caller, callee in uses(file):
            if node(file, caller) != node(HOMES[callee], callee):
                calls.add(node(file, caller), node(HOMES[callee], callee))
    order = list(calls.static_order())  # raises CycleError, which names the circle
    assert order.index("state/request.c") < order.index("protocol/send.c")
    TopologicalSorter({file: includes(file) for file in FILES}).prepare()
