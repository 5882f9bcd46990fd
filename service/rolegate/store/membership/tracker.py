"""The interface that the trackers for both sources of rules implement."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.credentials.holds import PolicyFor
from rolegate.store.source import Logger
from rolegate.store.sql.database import Database

_T = TypeVar("_T")

_CATCH_UP_TIMEOUT = 2.0  # seconds


class MembershipTracker(ABC):
    """Follows the rules, and places a hold for each person who leaves a workspace.

    Safety never depends on a timer: a look-up of a key or an app that could miss a hold first
    waits for that hold to be placed. Methods raise Outage unless they say otherwise.
    """

    folder: str | None = None  # the path of the rules, or None if they are in the database

    def __init__(self, database: Database, log: Logger) -> None:
        self._database = database
        self._log = log

    @abstractmethod
    def probe(self) -> object | None:
        """Returns None if a look-up must catch up first. Any thread may call this.

        Otherwise it returns what it saw of the rules, which can be passed to `RuleSource.current`.
        """

    @abstractmethod
    async def catch_up(self, workspaces: Collection[str] | None = None) -> None:
        """Places the holds for everyone who has so far left these workspaces, or any."""

    @abstractmethod
    async def write(self, work: Callable[[sa.Connection, PolicyFor], _T]) -> _T:
        """Runs `work` under the lock on credentials, perhaps again after a rollback.

        No hold is outstanding in a workspace whose policy `work` is given. A key that it creates is
        thus never held because its owner left earlier, and is always held if they leave later.
        """

    async def catch_up_for(self, users: Collection[str]) -> None:
        """Places the holds of at least these users."""
        await self.catch_up()

    async def try_to_catch_up(self, workspace: str = "", user: str = "") -> None:
        """Catches up if it can do so quickly. It raises nothing, so lists work during an outage."""
        with suppress(Outage, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_TIMEOUT):
                if user:
                    await self.catch_up_for([user])
                else:
                    await self.catch_up([workspace] if workspace else None)

    async def finish(self) -> None:  # noqa: B027  the database keeps what the next start needs
        """Before shutdown, places any holds whose cause the next start could not see."""

    def _report(self, placed: Mapping[str, int] | None) -> None:
        for hold, count in (placed or {}).items():
            restore = f"rolegate credentials restore --hold {hold}"
            self._log.warning("keys and apps put on hold", hold=hold, count=count, restore=restore)
