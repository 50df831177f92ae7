"""Holds signals back while the daemon is imported, so that SIGTERM is a clean stop from the first moment."""

import signal


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    from fabricd.main import main as run

    run()
