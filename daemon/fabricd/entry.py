"""Holds signals back while the daemon is imported, so that SIGTERM is a clean stop from the first moment."""

import gc
import signal

from fabricd.signals import STOP_SIGNALS


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.disable()  # until it is ready: in a restart, every message waits for these imports
    from fabricd.main import main as run

    run()
