"""Ties an exported folder to the database and the revision that it came from."""

from hashlib import sha256

import sqlalchemy as sa

from rolegate.formats.export_file import Exported
from rolegate.store.sql.schema import history_gaps, revisions


def stamp_of(connection: sa.Connection, revision: int) -> str | None:
    query = sa.select(revisions.c.stamp).where(revisions.c.revision == revision)
    stamp: str | None = connection.scalar(query)
    return stamp


def identity_of(connection: sa.Connection) -> str:
    """Returns a hash of the time at which the history began, which only a copy would share."""
    began = sa.select(history_gaps.c.time).where(history_gaps.c.cause == "before_history")
    return _short(str(time.timestamp())) if (time := connection.scalar(began)) else ""


def exported_at(revision: str, stamp: str, identity: str) -> Exported:
    return Exported(int(revision), _short(stamp), identity)


def has_revision(connection: sa.Connection, exported: Exported) -> bool:
    """Returns False if the export's revision is too old to be stored, or is a diverged copy's."""
    stamp = stamp_of(connection, exported.revision)
    return stamp is not None and _short(stamp) == exported.stamp


def _short(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
