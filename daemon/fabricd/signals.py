"""The signals that stop the daemon."""

import signal
from typing import Final

RESTART_SIGNAL: Final = signal.SIGUSR2  # the units' RestartKillSignal: another daemon is about to start
STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, RESTART_SIGNAL)
