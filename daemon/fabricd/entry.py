"""The entry point. It blocks signals during the imports, so that an early SIGTERM stops cleanly."""

import gc
import signal

from fabricd.signals import STOP_SIGNALS


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.disable()  # until the daemon is ready: in a restart, every message waits for these imports
    from fabricd.main import main as run

    run()
