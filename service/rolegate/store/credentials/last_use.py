"""Records when each key and app was last used, in the background."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.callers import Credential
from rolegate.model.errors import Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.schema import api_keys, approvals

_PRECISION = 60.0  # seconds; further uses within this time are not written
_MOST_AT_ONCE = 200  # kept small, since a revocation has to wait for the write


class Use(NamedTuple):
    kind: str  # "key" or "app"
    user: str
    id: str
    workspace: str


class LastUse:
    """Any thread may call `note`. Only the event loop calls `write`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[Use, datetime] = {}
        self._noted: set[tuple[str, ...]] = set()
        self._noted_since = monotonic()

    def note(self, credential: Credential, workspace: str) -> None:
        use = credential.kind, credential.user, credential.id, workspace
        if use not in self._noted and workspace in credential.workspaces:
            self._noted.add(use)
            self._unwritten[Use(*use)] = datetime.now(UTC)

    async def write(self) -> None:
        """Stores the noted uses. During an outage they are kept for the next call."""
        if monotonic() - self._noted_since > _PRECISION:  # so that each use is noted again
            self._noted, self._noted_since = set(), monotonic()
        waiting = list(self._unwritten.copy().items())
        with suppress(Outage):
            for start in range(0, len(waiting), _MOST_AT_ONCE):
                times = dict(waiting[start : start + _MOST_AT_ONCE])
                await self._database.write(partial(_store, times=times))
                for use, time in times.items():
                    if self._unwritten.get(use) == time:
                        del self._unwritten[use]


def last_use(approval: sa.Row[Any], workspace: str) -> datetime | None:
    written = (approval.use_times or {}).get(workspace)
    return datetime.fromisoformat(written) if written else None


def _store(connection: sa.Connection, times: dict[Use, datetime]) -> None:
    """Stores each time of use, unless a later one is stored."""
    if of_keys := [{"key": u.id, "time": time} for u, time in times.items() if u.kind == "key"]:
        used, given = api_keys.c.use_time, sa.bindparam("time", type_=api_keys.c.use_time.type)
        earlier = api_keys.c.id == sa.bindparam("key"), used.is_(None) | (used < given)
        connection.execute(api_keys.update().where(*earlier).values(use_time=given), of_keys)
    if not (of_apps := {use: time for use, time in times.items() if use.kind == "app"}):
        return
    users, names = {use.user for use in of_apps}, {use.id for use in of_apps}
    among = approvals.c.user_id.in_(users), approvals.c.app.in_(names)
    rows = {(r.user_id, r.app): r for r in connection.execute(sa.select(approvals).where(*among))}
    written: dict[str, dict[str, str]] = {}
    for (_, user, name, workspace), time in of_apps.items():
        if (row := rows.get((user, name))) and workspace in row.workspaces:
            latest = max(time, last_use(row, workspace) or time)
            written.setdefault(row.id, dict(row.use_times or {}))[workspace] = latest.isoformat()
    if written:
        update = approvals.update().where(approvals.c.id == sa.bindparam("approval"))
        connection.execute(update, [{"approval": k, "use_times": v} for k, v in written.items()])
