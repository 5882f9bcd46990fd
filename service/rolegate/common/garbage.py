"""Tunes the garbage collector of a process that serves."""

import gc


def collect_rarely() -> None:
    """Call it once started. Each collection would otherwise walk the modules and the policy."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
