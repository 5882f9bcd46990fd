"""What the admin RPCs share: reading one workspace's rules, and making one change."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rolegate.app import messages
from rolegate.app.context import CallContext
from rolegate.app.monitor import Monitor
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.errors import FailedPrecondition
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.source import RuleSource
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_changes import RuleChange, commit
from rolegate.store.sql.rule_edits import Edit


class AdminBase:
    def __init__(self, source: RuleSource, database: Database | None, monitor: Monitor) -> None:
        self._source = source
        self._database = database
        self._monitor = monitor

    async def _policy_for(self, workspace: str, user: str | None) -> Policy:
        """Right for a workspace's roles and one user or group there or, with None, for all."""

        async def wanted() -> Selection:
            return Selection({workspace: None if user is None else {user, ROLE_LINES}})

        return await self._source.refreshed_for(wanted)

    def _require_database(self, file: str) -> None:
        if self._source.kind == "files":
            path = Path(self._source.name) / file
            raise FailedPrecondition(
                f"rules come from files: edit {path}, or serve with --rules database"
            )

    async def _change(
        self, request: Any, context: CallContext, edit: Callable[[sa.Connection], Edit]
    ) -> dict[str, Any]:
        action = request.DESCRIPTOR.name.removesuffix("Request")
        whole = action.encode() + request.SerializeToString(deterministic=True)
        change = RuleChange(
            Author(action, context.sender, messages.read_actor(request.actor)),
            getattr(request, "workspace", names.ANY),
            getattr(request, "user", ""),
            edit,
            request.if_revision if request.HasField("if_revision") else None,
            names.label(request.request_id, "request_id"),
            sha256(whole).hexdigest(),
        )
        assert self._database is not None  # it holds the rules
        revision, changed = await self._database.write(lambda c: commit(c, change), Lock.RULES)
        return {"revision": revision, "changed": changed}


def read_person(request: Any) -> tuple[str, str]:
    return names.workspace(request.workspace), names.user(request.user)


def read_filter(request: Any) -> tuple[str, str | None]:
    """The workspace to list, and the one user to list there, if any."""
    return names.workspace(request.workspace), names.user(request.user) if request.user else None
