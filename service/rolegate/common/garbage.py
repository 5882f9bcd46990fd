"""Tunes the garbage collector of rolegate's own processes."""

import gc


def collect_rarely() -> None:
    gc.set_threshold(20_000, 20, 100)


def freeze_what_is_loaded() -> None:
    """Call it once started. Each collection would otherwise walk the modules and the policy."""
    gc.collect()
    gc.freeze()
    collect_rarely()  # a spawned worker has not run the command's start
