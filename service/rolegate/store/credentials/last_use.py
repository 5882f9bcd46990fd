"""Records when each key and app was last used, in the background."""

from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from rolegate.model.callers import Credential
from rolegate.model.errors import Outage
from rolegate.store.credentials.in_workspace import Use, record_uses
from rolegate.store.sql.database import Database

_PRECISION = 60.0  # seconds; further uses within this time are not written
_MOST_AT_ONCE = 200  # kept small, since a revocation has to wait for the write


class LastUse:
    """Any thread may call `note`. Only the event loop calls `write`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[Use, datetime] = {}
        self._noted: set[tuple[str, ...]] = set()
        self._noted_since = monotonic()

    def note(self, credential: Credential, workspace: str) -> None:
        if monotonic() - self._noted_since > _PRECISION:
            self._noted, self._noted_since = set(), monotonic()
        use = credential.kind, credential.user, credential.id, workspace
        if use not in self._noted and workspace in credential.workspaces:
            self._noted.add(use)
            self._unwritten[Use(*use)] = datetime.now(UTC)

    async def write(self) -> None:
        """Stores the noted uses. During an outage they are kept for the next call."""
        waiting = list(self._unwritten.copy().items())
        with suppress(Outage):
            for start in range(0, len(waiting), _MOST_AT_ONCE):
                await self._write(dict(waiting[start : start + _MOST_AT_ONCE]))

    async def _write(self, times: dict[Use, datetime]) -> None:
        await self._database.write(lambda connection: record_uses(connection, times))
        for use, time in times.items():
            if self._unwritten.get(use) == time:
                del self._unwritten[use]
