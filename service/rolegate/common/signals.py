"""Turns the signals that ask a process to stop into an event."""

import asyncio
import signal


def stop_on_signals(stop: asyncio.Event) -> asyncio.Event:
    """Returns `stop`, which SIGINT and SIGTERM will set. A second signal cuts no clean-up short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
