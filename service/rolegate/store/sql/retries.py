"""Keeps the outcome of each request that has an id, so that a retry returns it."""

import re
from datetime import timedelta
from hashlib import sha256

import sqlalchemy as sa

from rolegate.model.errors import Malformed
from rolegate.store.sql.schema import now, requests

_KEPT = timedelta(hours=24)
_IS_HASH = re.compile("[0-9a-f]{64}").fullmatch


def earlier_outcome(
    connection: sa.Connection, request_id: str, fingerprint: str
) -> tuple[str, bool] | None:
    """Returns the outcome that was kept, if any. None is final only under the change's lock."""
    if not request_id:
        return None
    named = requests.c.id.in_([request_id, _hashed(request_id)])
    row = connection.execute(
        sa.select(requests).where(named, requests.c.time >= now() - _KEPT)
    ).first()
    if row is None:
        return None
    if row.fingerprint != fingerprint:
        raise Malformed("this request_id was used for another request", "REQUEST_ID_REUSED")
    return row.revision, row.changed


def keep_outcome(
    connection: sa.Connection, request_id: str, fingerprint: str, result: str, changed: bool
) -> None:
    if request_id:
        connection.execute(requests.delete().where(requests.c.time < now() - _KEPT))
        outcome = {"fingerprint": fingerprint, "revision": result, "changed": changed}
        connection.execute(requests.insert().values(id=request_id, time=now(), **outcome))


def hash_ids(connection: sa.Connection, where: sa.ColumnElement[bool]) -> None:
    """Replaces the matching ids with hashes, by which a retry still finds its outcome."""
    for request_id in connection.scalars(sa.select(requests.c.id).where(where)).all():
        if not _IS_HASH(request_id):
            this = requests.update().where(requests.c.id == request_id)
            connection.execute(this.values(id=_hashed(request_id)))


def _hashed(request_id: str) -> str:
    return sha256(f"request_id\n{request_id}".encode()).hexdigest()
