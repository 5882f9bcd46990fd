"""Finds the changes, made since a folder was exported, that applying the folder would undo.

The log of revisions says whose rules were touched. An apply labels its own revisions with the
export's stamp, so that the same folder can be edited and applied again and again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256

import sqlalchemy as sa

from rolegate.analysis.release import Objection
from rolegate.formats.export_file import Exported
from rolegate.model.errors import Outage
from rolegate.model.names import ANY
from rolegate.model.rules import Rule, line_of
from rolegate.model.selection import ROLE_LINES, user_of
from rolegate.store.sql.schema import history, history_gaps, revisions
from rolegate.store.sql.triggers import Bypassable, require_triggers

_NUMBER, _STAMP = revisions.c.revision, revisions.c.stamp
_Whose = tuple[str, str | None]  # a workspace and a user, or None for all of them


def stamp_of(connection: sa.Connection, revision: int) -> str | None:
    stamp: str | None = connection.scalar(sa.select(_STAMP).where(_NUMBER == revision))
    return stamp


def identity_of(connection: sa.Connection) -> str:
    """From the instant at which its history began, which only a copy of a database shares."""
    if not sa.inspect(connection).has_table(history_gaps.name):
        return ""
    began = sa.select(history_gaps.c.time).where(history_gaps.c.cause == "before_history")
    return _short(str(time.timestamp())) if (time := connection.scalar(began)) else ""


def exported_at(revision: str, stamp: str, identity: str) -> Exported:
    return Exported(int(revision), _short(stamp), identity)


def label(connection: sa.Connection, exported: Exported, before: int, shared_only: bool) -> None:
    """Marks the revisions after `before` as the folder's own. Their stamps stay unique."""
    # What a release does to a workspace's lines is not in the folder.
    own = [revisions.c.workspace == ANY] if shared_only else []
    labelled = _STAMP + _label(exported, shared_only)
    connection.execute(revisions.update().where(_NUMBER > before, *own).values(stamp=labelled))


@dataclass(frozen=True, slots=True)
class Since:
    """The last revision that touched each subject: by the folder's own applies, and by others."""

    own: dict[_Whose, int]
    others: dict[_Whose, int]
    enabled: int  # the last at which someone switched an entry back on
    unknown: str = ""  # why the log cannot tell

    def objections(self, added: Iterable[Rule], removed: Iterable[Rule]) -> Iterator[Objection]:
        for verb, rules in (("added", added), ("removed", removed)):
            for rule in rules:
                whose = "these roles" if user_of(rule) == ROLE_LINES else f"{user_of(rule)}'s lines"
                if why := self.changed(rule.workspace, user_of(rule), whose):
                    yield Objection("undone", rule.workspace, line_of(rule), f"to be {verb}; {why}")

    def changed(self, workspace: str, user: str, what: str, also: int = 0) -> str:
        """In words, if someone else has had the last word on these lines."""
        if self.unknown:
            return self.unknown
        keys = (workspace, user), (workspace, None), (ANY, None)
        theirs = max(also, *(self.others.get(key, 0) for key in keys))
        ours = max(self.own.get(key, 0) for key in keys)
        return f"{what} changed at revision {theirs}" if theirs > ours else ""


def since(connection: sa.Connection, exported: Exported, shared_only: bool) -> Since:
    whole, shared = (_STAMP.endswith(_label(exported, only)) for only in (False, True))
    start: int | None = exported.revision
    stamp = stamp_of(connection, exported.revision)
    if stamp is None or _short(stamp) != exported.stamp:
        # At an earlier apply the database was equal to the folder, so that is as good a start.
        equal = whole | shared if shared_only else whole
        start = connection.scalar(sa.select(sa.func.min(_NUMBER)).where(equal))
    if start is None:
        # As when one environment is promoted to the next. No change here was made "since".
        if exported.database not in ("", identity_of(connection)):
            return Since({}, {}, 0)
        oldest = connection.scalar(sa.select(sa.func.min(_NUMBER))) or 0
        cause = (
            "is too old"
            if oldest > exported.revision
            else "is too old, or of a copy of this database"
        )
        return Since({}, {}, 0, f"the export {cause}, so any line may have changed since")
    try:
        require_triggers(connection)
    except Bypassable:
        return Since({}, {}, 0, "the triggers have been off, so any line may have changed since")
    except Outage:
        pass  # an older schema has fewer, and the commit counts them once it has migrated

    # These change only `disabled`, which apply never lifts.
    switched = sa.select(history.c.revision, history.c.action).where(
        history.c.workspace == ANY, history.c.action.in_(("DisableTool", "EnableTool"))
    )
    switches = dict(connection.execute(switched).all())
    own: dict[_Whose, int] = {}
    others: dict[_Whose, int] = {}
    enabled = 0
    # Reading migrates nothing, and in an older schema each revision is of a whole workspace.
    columns = {column["name"] for column in sa.inspect(connection).get_columns(revisions.name)}
    whose = revisions.c.user_id if "user_id" in columns else sa.null()
    later = sa.select(_NUMBER, revisions.c.workspace, whose, whole | shared)
    for number, workspace, user, is_own in connection.execute(
        later.where(_NUMBER > start).order_by(_NUMBER)
    ):
        action = switches.get(str(number)) if (workspace, user) == (ANY, ROLE_LINES) else None
        if is_own or action is None:
            (own if is_own else others)[workspace, user] = number
        elif action == "EnableTool":
            enabled = number
    return Since(own, others, enabled)


def _short(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _label(exported: Exported, shared_only: bool) -> str:
    return f" {'shared' if shared_only else 'whole'} {exported.stamp}"
