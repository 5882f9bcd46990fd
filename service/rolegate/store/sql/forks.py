"""Makes a fork wait until no thread is using SQLite, and tracks whether forked children still live.

SQLite counts its locks in memory. A child that was forked during a transaction would believe for
ever that it held that transaction's locks.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rolegate.model.errors import Outage

_LONGEST_WAIT = 10.0

_entrance = threading.RLock()  # held by a thread that is about to fork
_inside: set[int] = set()
_inside_at_fork: set[int] = set()

_forks: int | None = None  # how many there have been since SQLite was first used
# By the fork's number, a pipe whose other end only the child has. None if none could be made.
_children: dict[int, int | None] = {}
_childs_end: list[int] = []
_children_lock = threading.RLock()


@contextmanager
def delayed() -> Iterator[None]:
    """Delays any fork until the block ends. Wrap every use of a SQLite connection in this."""
    if (thread := threading.get_ident()) in _inside:
        yield
        return
    with _entrance:
        _inside.add(thread)
    try:
        yield
    finally:
        _inside.discard(thread)


def watch() -> int:
    """Starts counting forks, and returns a mark to pass to `any_child_since`."""
    global _forks
    _forks = _forks or 0
    return _forks


def any_child_since(mark: int) -> bool:
    """Returns whether a child that was forked after the mark, or its descendant, still lives."""
    with _children_lock:
        for number, reader in list(_children.items()):
            with suppress(BlockingIOError):
                if reader is not None and not os.read(reader, 1):
                    os.close(reader)
                    del _children[number]
        return any(number > mark for number in _children)


def require_clean_fork() -> None:
    if _inside_at_fork:
        raise Outage("this process forked during a long SQLite transaction; start it again")


def _before_fork() -> None:
    global _forks
    _entrance.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    while _inside and time.monotonic() < deadline:
        time.sleep(0.001)
    _children_lock.acquire()
    if _forks is not None:
        any_child_since(_forks)  # to close the pipes of those that have ended
        _children[_forks := _forks + 1] = None
        with suppress(OSError):
            reader, end = os.pipe()
            os.set_blocking(reader, False)
            _children[_forks] = reader
            _childs_end.append(end)


def _in_parent() -> None:
    while _childs_end:
        os.close(_childs_end.pop())
    _children_lock.release()
    _entrance.release()


def _in_child() -> None:
    _inside_at_fork.update(_inside)
    _inside.clear()
    _childs_end.clear()  # it stays open until an exit or an exec, as the database's files do
    for reader in filter(None, _children.values()):
        os.close(reader)
    _children.clear()
    _children_lock.release()
    _entrance.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
