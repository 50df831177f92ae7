"""`fabricctl exec`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import click

from fabricctl import provider
from fabricctl.common import Failure, NoDaemon, plain, socket_option
from fabricctl.launch import slurm
from fabricctl.launch.children import Children, start_failure
from fabricctl.launch.choice import daemon_answers, plan_private
from fabricctl.launch.job_daemons import JobDaemons
from fabricctl.launch.launcher import ENDING_SIGNALS
from fabricctl.launch.terminal import open_closed_streams
from nodefabric._daemon.private import DaemonFailed

FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


@click.command(context_settings={"allow_interspersed_args": False})
@socket_option
@click.argument("program", nargs=-1, required=True, metavar="COMMAND [ARGUMENT]...")
def command(socket: str | None, program: tuple[str, ...]) -> None:
    """Run a command, such as mpiexec, with a daemon and the variables of `env`.

    If no daemon answers, it gets a private one, unless Slurm runs it on other machines. The exit status is
    the command's.
    """
    open_closed_streams()
    if trouble := provider.trouble_with_command(program):
        raise Failure(trouble)
    if trouble := provider.trouble():  # only a warning, since the command may not need the provider
        click.echo(f"fabricctl: {plain(trouble)}", err=True)
    os.environ.update(slurm.variables(program))
    if not slurm.submits_elsewhere(program) and not daemon_answers(socket):
        sys.exit(asyncio.run(_beside_private_daemon(program)))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with _starting(program):
        os.execvpe(program[0], program, os.environ | provider.for_any_launcher(socket))


@contextlib.contextmanager
def _starting(program: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        text, status = start_failure(program[0], error)
        click.echo(f"fabricctl: {plain(text)}", err=True)
        sys.exit(status)


async def _beside_private_daemon(program: Sequence[str]) -> int:
    children, signals = Children(), asyncio.Queue[int]()
    for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    private = JobDaemons(plan_private(1, None), children)
    try:
        await private.start()
        if not signals.empty():
            return 128 + signals.get_nowait()
        env = os.environ | provider.for_any_launcher(private.daemons[0].socket)
        # A rank on another machine then looks for that machine's own daemon.
        env["FABRIC_PRIVATE_SOCKET"] = env["FABRIC_SOCKET"]
        with _starting(program):  # in our process group, so that the command can read the terminal
            child = children.start(program, env=env, process_group=None, close_fds=False)
        child.exited.add_done_callback(lambda _: signals.put_nowait(0))
        while (received := await signals.get()) and not child.exited.done():
            # The terminal has already sent it to the command.
            if not (received in FROM_KEYBOARD and _in_foreground()):
                os.kill(child.process.pid, received)
        status = child.exited.result()
        return status if status >= 0 else 128 - status
    except DaemonFailed as error:
        raise NoDaemon(str(error)) from None
    finally:
        await private.stop()


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
