"""Each wait is traced to the line that waits, through threads, tasks and asyncio's combinators."""

import asyncio
import contextlib
import gc
import inspect
import threading
import time
import weakref
from pathlib import Path

import msgspec
import pytest

import nodefabric
from fabric_core.control import pack
from fabric_core.limits import MAX_CONTROL_REQUEST
from fabric_core.waits import WaitReport
from harness.daemons import eventually, until
from nodefabric._diagnostics import waits
from nodefabric._diagnostics.waits import describe


def report(ep):
    """As the endpoint's own thread would make it."""
    bodies = []
    thread = threading.Thread(target=lambda: bodies.append(describe(ep._core, ep._attachment.loop)))
    thread.start()
    thread.join()
    assert len(pack(bodies[0])) < MAX_CONTROL_REQUEST
    return msgspec.convert(bodies[0], WaitReport)


def lines(ep):
    return {
        wait.tag: wait.frame and (wait.frame.function, wait.frame.line)
        for wait in report(ep).waits
        if wait.blocked
    }


def last_line(function):
    source, first = inspect.getsourcelines(function)
    return function.__name__, first + len(source) - 1


async def plainly(ep, tag):
    await ep.recv(tag=tag)


async def by_request(ep, tag):
    await ep.irecv(tag=tag)


async def by_wait(ep, tag):
    await asyncio.wait([ep.irecv(tag=tag)])


async def by_gather(ep, tag):
    await asyncio.gather(ep.irecv(tag=tag))


async def by_wait_for(ep, tag):
    await asyncio.wait_for(asyncio.shield(ep.recv_object(tag=tag)), 600)


async def by_as_completed(ep, tag):
    await next(asyncio.as_completed([ep.irecv(tag=tag)]))


async def by_task_group(ep, tag):
    async with asyncio.TaskGroup() as group: group.create_task(ep.recv(tag=tag))  # fmt: skip  # noqa: E701


async def generator(ep, tag):
    yield await ep.recv(tag=tag)


async def test_each_task_waits_at_its_own_line(shared_nodes):
    ways = [plainly, by_request, by_wait, by_gather, by_wait_for, by_as_completed, by_task_group, generator]

    async def run(way, tag):
        await (anext(way(ep, tag)) if way is generator else way(ep, tag))

    async with nodefabric.open(socket=shared_nodes[0].socket) as ep:
        tasks = [asyncio.create_task(run(way, tag)) for tag, way in enumerate(ways)]
        await eventually(lambda: len(lines(ep)) == len(ways))
        assert lines(ep) == dict(enumerate(map(last_line, ways)))
        assert ["run", "plainly"] in [
            [frame.function for frame in stack.frames] for stack in report(ep).stacks
        ]
        for tag in range(len(ways)):
            await ep.send_object(ep.address, None, tag)
        await asyncio.gather(*tasks)


@contextlib.contextmanager
def waiting(ep, functions):
    """A thread for each, until the block ends and sends each its tag."""
    threads = [threading.Thread(target=function, args=(ep, tag)) for tag, function in enumerate(functions)]
    for thread in threads:
        thread.start()
    try:
        until(lambda: len(lines(ep)) == len(threads))
        yield
    finally:
        for tag, thread in enumerate(threads):
            ep.send(ep.address, b"", tag)
            thread.join()


@pytest.fixture
def ep(shared_nodes):
    with nodefabric.sync.open(socket=shared_nodes[0].socket) as endpoint:
        yield endpoint


def blocking(ep, tag):
    ep.recv(tag=tag)


def among_others(ep, tag):
    ep.wait_any([ep.irecv(tag=tag)])


def test_each_thread_waits_at_its_own_line_and_like_threads_share_a_stack(ep):
    with waiting(ep, [blocking, among_others, blocking]):
        assert lines(ep) == {0: last_line(blocking), 1: last_line(among_others), 2: last_line(blocking)}
        counts = {stack.frames[-1].source: stack.count for stack in report(ep).stacks}
        assert counts["ep.recv(tag=tag)"] == 2


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        (["/project/main.py", "/project/wave.py"], "/project/wave.py"),
        (["/project/main.py", "/env/lib/site-packages/trainer.py"], "/project/main.py"),
        (["/env/bin/solve", "/env/lib/site-packages/solver.py"], "/env/lib/site-packages/solver.py"),
    ],
)
def test_the_line_is_the_users_own_unless_the_whole_program_is_installed(ep, files, shown):
    def defined(file, body, **scope):
        exec(compile(f"def f(ep, tag): {body}", file, "exec"), scope := scope | {"__name__": Path(file).stem})
        return scope["f"]

    with waiting(ep, [defined(files[0], "inner(ep, tag)", inner=defined(files[1], "ep.recv(tag=tag)"))]):
        assert report(ep).waits[0].frame.file == shown


def test_deep_stacks_in_files_with_long_names_that_are_no_text_fit_the_report(ep):
    def deep(number):
        source = "def f(ep, tag, depth=200): f(ep, tag, depth - 1) if depth else ep.recv(tag=tag)"
        exec(compile(source, f"/{'é' * 2000}\udcff{number}.py", "exec"), scope := {"__name__": "program"})
        return scope["f"]

    with waiting(ep, map(deep, range(20))):
        assert report(ep).waits[0].frame.file.startswith("é")


def test_a_report_keeps_none_of_the_programs_variables_alive(ep):
    def holding(ep, tag):
        held = threading.Event()
        references.append(weakref.ref(held))
        ep.recv(tag=tag)

    references = []
    gc.disable()
    try:
        with waiting(ep, [holding]):
            assert references[0]() is not None
        assert references[0]() is None
    finally:
        gc.enable()


def test_what_other_endpoints_spend_on_answering_is_not_the_programs_work(ep, monkeypatch):
    def costly(*_):
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return WaitReport()

    monkeypatch.setattr(waits, "_report", costly)
    before = describe(ep._core, None)["cpu"]
    report(ep)
    assert describe(ep._core, None)["cpu"] - before < 0.05
