"""Tells a PostgreSQL connection that has gone silent from one that waits for a slow statement.

A pooler or a sidecar can acknowledge TCP and pass nothing on, so keepalives do not notice, and a
time limit would also end a wait for a lock. So each connection has a tag that shows in
pg_stat_activity. When one has heard nothing for a second, the watchdog looks there over a new
connection. If two looks find no backend at work for that tag, the connection is closed.

Each look also ends the backends of connections that we have closed. PostgreSQL may never hear of
the closing, and such a backend would keep its locks and its slot.
"""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import count
from threading import Lock
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg.abc import PQGen

from rolegate.model.cancellation import CANCELLATION

_T = TypeVar("_T")

_QUIET = 1.0  # seconds without an answer before a look, and between looks at a slow statement
_GRACE = 0.4  # seconds for a statement or its answer to travel
_LOOK_TIMEOUT = 2.0

# A pooler's own connections outlive their clients, so only a transaction or a statement is ours.
_BACKENDS = """
    SELECT pid, tag, state LIKE 'idle%%' OR wait_event_type IS NOT DISTINCT FROM 'Client',
        strpos(application_name, tag) > 0
    FROM pg_stat_activity, substring(application_name || ' ' || left(query, 30) FROM %(tags)s) tag
    WHERE tag IS NOT NULL AND state <> 'disabled'
        AND (state <> 'idle' OR pg_backend_pid() = %(pid)s)
"""
_TERMINATE = f"SELECT pg_terminate_backend(pid) FROM ({_BACKENDS}) b WHERE tag = ANY (%(closed)s)"  # noqa: S608


class Unanswered(psycopg.OperationalError):
    """The connection must be closed, since no answer will come or nobody waits for it."""


class _Look(NamedTuple):
    began: float = 0.0
    at_work: frozenset[str] = frozenset()  # tags
    shows_names: bool = False  # some poolers do not pass a client's application_name on


class Watch:
    """One connection's wait for an answer.

    The tag is in the connection's application_name if it is `named`, or else in each statement.
    """

    def __init__(self, watchdog: "Watchdog", tag: str, named: bool) -> None:
        self._watchdog, self.tag, self._named = watchdog, tag, named
        self.reset()

    def reset(self) -> None:
        """Call this when a statement is sent, and whenever bytes have moved."""
        self._since, self._misses = monotonic(), 0

    def check(self) -> None:
        """Call this a few times a second while nothing moves. Raises Unanswered if nothing will."""
        look = self._watchdog.last_look
        if look.began > self._since + _GRACE:
            self._since = look.began
            missed = self.tag not in look.at_work and (look.shows_names or not self._named)
            self._misses = self._misses + 1 if missed else 0
        if self._misses == 2:
            raise Unanswered("the connection went silent")
        if monotonic() > self._since + (_GRACE if self._misses else _QUIET):
            self._watchdog.look()

    def close(self, *, cleanly: bool = False) -> None:
        """Call this when the connection is closed. Unless `cleanly`, its backend is then ended."""
        self._watchdog.open_tags.discard(self.tag)
        if not cleanly:
            self._watchdog.look(afresh=True)


class Watchdog:
    """Watches the connections of one Database. Any thread may use it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.last_look = _Look()
        self.open_tags: set[str] = set()
        self._settings = settings
        self._prefix, self._numbers = f"{secrets.token_hex(5)}-", count(1)
        self._thread = ThreadPoolExecutor(1, "database-watchdog")
        self._looking: Future[None] | None = None
        self._lock = Lock()

    def watch(self, *, named: bool = False) -> Watch:
        watch = Watch(self, f"{self._prefix}{next(self._numbers)}", named)
        self.open_tags.add(watch.tag)
        return watch

    def connect(self, *_: object) -> psycopg.Connection[Any]:
        """Returns a blocking connection that is watched, for SQLAlchemy's `do_connect` event."""
        return self._connect(_Watched)

    def look(self, *, afresh: bool = False) -> None:
        """Starts a look, unless one is due to start, or one is running and need not be `afresh`."""
        with self._lock, suppress(RuntimeError):  # it has been closed
            if not (last := self._looking) or last.done() or (afresh and last.running()):
                self._looking = self._thread.submit(self._look)

    def close(self) -> None:
        """Gives a last look a moment, since it may have a lock to free."""
        self._thread.shutdown(wait=False)
        wait(filter(None, [self._looking]), _LOOK_TIMEOUT)

    def _connect(self, kind: type["_Watched"], **settings: Any) -> "_Watched":
        watch = self.watch(named=True)
        # PostgreSQL keeps 63 bytes of the name, and makes four of each one that is not ASCII.
        name = self._settings["application_name"].encode("ascii", "replace").decode()[:40]
        settings = self._settings | settings | {"application_name": f"{name} {watch.tag}"}
        try:
            # A pooler may give each transaction another session, which lacks what was prepared.
            connection = kind.connect(**settings, prepare_threshold=None)
        except BaseException:
            watch.close(cleanly=True)
            raise
        connection.watch = watch
        return connection

    def _look(self) -> None:
        """If it fails, everyone keeps waiting, since a full database still answers the others."""
        try:
            with closing(self._connect(_Looking, autocommit=True)) as connection:
                began, own = monotonic(), connection.watch.tag
                values = {"tags": f"{self._prefix}[0-9]+", "pid": connection.info.backend_pid}
                rows = connection.execute(f"/* {own} */ {_BACKENDS}", values).fetchall()
                at_work = frozenset(tag for _, tag, waits, _ in rows if not waits)
                if own in at_work:  # it is not if track_activities is off
                    self.last_look = _Look(began, at_work, any(named for *_, named in rows))
                if closed := [tag for _, tag, *_ in rows if tag not in self.open_tags]:
                    connection.execute(_TERMINATE, values | {"closed": closed})
        except psycopg.Error:
            pass
        if self.last_look.began < monotonic() - _GRACE:
            sleep(_GRACE)  # those who wait will ask again at once


class _Watched(psycopg.Connection[Any]):
    """It also interrupts its statement when the caller of the thread's work has gone.

    If a write ran on, it would keep its lock, and could give access after the caller's next
    request had revoked it.
    """

    watch: Watch

    def wait(self, gen: PQGen[_T], *arguments: Any, **settings: Any) -> _T:
        """psycopg does all of a connection's I/O here."""
        try:
            return super().wait(self._watching(gen), *arguments, **settings)
        except Unanswered:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self.watch.close(cleanly=isinstance(self, _Looking))

    def _watching(self, steps: PQGen[_T]) -> PQGen[_T]:
        self._give_up_at: float | None = None
        try:
            wanted = next(steps)
            self.watch.reset()
            while True:
                if ready := (yield wanted):
                    self.watch.reset()
                else:  # a tenth of a second has passed
                    self._check()
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def _check(self) -> None:
        self.watch.check()
        if self._give_up_at and monotonic() > self._give_up_at:
            raise Unanswered("the caller gave up")
        if not self._give_up_at and (caller := CANCELLATION.get()) and caller.requested:
            self._give_up_at = monotonic() + _QUIET
            try:
                self.cancel_safe(timeout=_QUIET)
            except psycopg.Error:  # it may yet arrive, and must not hit the connection's next user
                raise Unanswered("the caller gave up") from None


class _Looking(_Watched):
    """The watchdog's own connection, which has a plain time limit."""

    def _check(self) -> None:
        self._give_up_at = self._give_up_at or monotonic() + _LOOK_TIMEOUT
        if monotonic() > self._give_up_at:
            raise Unanswered("it did not answer in time")
