"""Measures work without a clock."""

import cProfile


def calls_in(work):
    """Returns how many function calls `work` makes in this thread, once its caches are warm."""
    work()
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())
