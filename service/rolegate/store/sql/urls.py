"""Database URLs."""

from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError

from rolegate.model.errors import Error

# Without these, a connection to a host that vanished would hang for many minutes.
_POSTGRESQL_DEFAULTS = {
    "application_name": "rolegate",
    "connect_timeout": "2",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}


def default_url(state: Path) -> str:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return sa.URL.create("sqlite", database=str(state.resolve() / "rolegate.db")).render_as_string()


def absolute_url(url: str, folder: Path = Path()) -> str:
    """Returns a URL that names the same SQLite file even after the working directory changes."""
    parsed = parse_url(url)
    if parsed.drivername != "sqlite":
        return url
    file = folder / (parsed.database or "")
    return parsed.set(database=str(file.absolute())).render_as_string()


def parse_url(text: str) -> sa.URL:
    # No message quotes the URL, which can hold a password.
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=url.database)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise Error("a database URL is sqlite:///FILE or postgresql://USER@HOST/NAME")
    if find_spec("psycopg") is None:
        raise Error("PostgreSQL needs rolegate's `postgres` extra: pip install '.[postgres]'")
    query = _POSTGRESQL_DEFAULTS | dict(url.query)
    hosts = query.get("host") or query.get("hostaddr") or url.host or ""
    # One host that is a standby is still connected to, so that the status can say so.
    if not isinstance(hosts, str) or "," in hosts:
        query.setdefault("target_session_attrs", "primary")
    return url.set(drivername="postgresql+psycopg", query=query)
