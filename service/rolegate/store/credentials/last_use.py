"""Records when each key and app was last used, off the path of the request that used it."""

from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from rolegate.model.callers import Credential
from rolegate.model.errors import Outage
from rolegate.store.credentials.in_workspace import Use, record_uses
from rolegate.store.sql.database import Database

_PRECISION = 60.0  # seconds, within which a further use is not written
_MOST_AT_ONCE = 200  # since a revocation waits for the write


class LastUse:
    """Any thread may `note` a use, and one event loop writes them."""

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
        """What cannot be written now is kept for the next time."""
        waiting = list(self._unwritten.copy().items())
        with suppress(Outage):
            for start in range(0, len(waiting), _MOST_AT_ONCE):
                await self._write(dict(waiting[start : start + _MOST_AT_ONCE]))

    async def _write(self, times: dict[Use, datetime]) -> None:
        await self._database.write(lambda connection: record_uses(connection, times))
        for use, time in times.items():
            if self._unwritten.get(use) == time:
                del self._unwritten[use]
