"""Reads from Linux how much memory there is, and how much a command has taken. All is in bytes."""

import os
from contextlib import suppress
from pathlib import Path

_PAGE = os.sysconf("SC_PAGE_SIZE")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller that /proc names, which is none in version 2.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def total_memory() -> int:
    """Returns the machine's memory, or the limit of this container or systemd unit if less."""
    limits, lines = [_PAGE * os.sysconf("SC_PHYS_PAGES")], list[str]()
    with suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller in _LIMIT_FILES:
            (mount, name), own = _LIMIT_FILES[controller], Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is written as "max"
                    limits.append(int((_CGROUPS / mount / folder / name).read_text()))
    return min(limits)


def memory_of(pid: int) -> int:
    """Returns what a process and its descendants hold, or 0 if that cannot be read.

    It leaves out mapped files, since all copies of a program share them.
    """
    pages, pids = 0, [str(pid)]
    for each in pids:  # the loop also visits what it appends
        with suppress(OSError):
            _, resident, shared, *_ = Path(f"/proc/{each}/statm").read_bytes().split()
            pages += int(resident) - int(shared)
            for thread in os.listdir(f"/proc/{each}/task"):
                pids += Path(f"/proc/{each}/task/{thread}/children").read_text().split()
    return pages * _PAGE
