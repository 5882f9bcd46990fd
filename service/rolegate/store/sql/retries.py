"""Keeps the outcome of each request that has an id, so that a retry returns it."""

from datetime import timedelta

import sqlalchemy as sa

from rolegate.model.errors import Malformed
from rolegate.store.sql.schema import now, requests

_KEPT = timedelta(hours=24)


def earlier_outcome(
    connection: sa.Connection, request_id: str, fingerprint: str
) -> tuple[str, bool] | None:
    """Returns the outcome that was kept, if any. Call it under the change's lock."""
    if not request_id:
        return None
    connection.execute(requests.delete().where(requests.c.time < now() - _KEPT))
    row = connection.execute(sa.select(requests).where(requests.c.id == request_id)).first()
    if row is None:
        return None
    if row.fingerprint != fingerprint:
        raise Malformed("this request_id was used for another request", "REQUEST_ID_REUSED")
    return row.revision, row.changed


def keep_outcome(
    connection: sa.Connection, request_id: str, fingerprint: str, result: str, changed: bool
) -> None:
    if request_id:
        outcome = {"fingerprint": fingerprint, "revision": result, "changed": changed}
        connection.execute(requests.insert().values(id=request_id, time=now(), **outcome))
