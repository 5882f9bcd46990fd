"""Tunes the garbage collector of rolegate's own processes."""

import gc


def collect_rarely() -> None:
    # A collection stops every thread. The second number keeps all but the rarest to about 20 ms.
    gc.set_threshold(10_000, 3, 1000)


def freeze_what_is_loaded() -> None:
    """Call it once started. Each collection would otherwise walk the modules and the policy."""
    gc.collect()
    gc.freeze()
    collect_rarely()  # a spawned worker has not run the command's start
