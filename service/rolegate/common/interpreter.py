"""Tunes the garbage collector and the threads of rolegate's own processes."""

import gc
import sys


def collect_rarely() -> None:
    # A collection stops every thread. The second number keeps all but the rarest to about 20 ms.
    gc.set_threshold(10_000, 3, 1000)


def tune_for_serving() -> None:
    """Call it once started."""
    gc.collect()
    gc.freeze()  # or each collection would walk the modules and the policy
    # While a thread is at work, a call waits this long each time that it needs the GIL back.
    sys.setswitchinterval(0.0002)
    collect_rarely()  # a spawned worker has not run the command's start
