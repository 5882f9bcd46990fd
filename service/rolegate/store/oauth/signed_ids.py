"""Ids that carry what they stand for, so that nothing has to be stored. Anyone can read one."""

import hmac
import json
import secrets
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

import sqlalchemy as sa

from rolegate.store.sql.schema import clients, now

# The replicas share the key as a row among the clients. No request can name this id.
_KEY_ROW = "*"
_SIGNATURE = 22  # characters, which is over 128 bits
# Text that compresses to almost nothing. Changing it would make the ids in use unreadable.
_USUAL = (
    b'"client_secret_basic","client_secret_post","none",true,false,null,/mcp/auth/redirect",'
    b'"http://localhost:","http://127.0.0.1:/oauth/callback","https://'
)


def find_key(connection: sa.Connection) -> str | None:
    query = sa.select(clients.c.secret_hash).where(clients.c.id == _KEY_ROW)
    return connection.execute(query).scalar()


def make_key(connection: sa.Connection) -> str:
    """Returns the key, and makes it if there is none. It needs the lock on credentials."""
    if not (key := find_key(connection)):
        key = secrets.token_hex(32)
        unused = {"name": "", "auth_method": "", "redirect_uris": [], "refreshes": False}
        row = {"id": _KEY_ROW, "secret_hash": key, "standing": "key", "time": now()}
        connection.execute(clients.insert().values(row | unused))
    return key


def sign(key: str, prefix: str, values: list[Any]) -> str:
    packer = zlib.compressobj(9, wbits=-15, zdict=_USUAL)
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    body = prefix + _encode(packer.compress(text.encode()) + packer.flush())
    return body + _signature(key, body)


def read(connection: sa.Connection, prefix: str, signed: str) -> list[Any] | None:
    """Returns the values, or None unless `sign` made this id with this prefix."""
    body, signature = signed[:-_SIGNATURE], signed[-_SIGNATURE:]
    if not (body.startswith(prefix) and (key := find_key(connection))):
        return None
    if not hmac.compare_digest(signature.encode(), _signature(key, body).encode()):
        return None
    packed = urlsafe_b64decode(body.removeprefix(prefix) + "==")
    return list(json.loads(zlib.decompressobj(-15, _USUAL).decompress(packed)))


def _signature(key: str, body: str) -> str:
    return _encode(hmac.digest(key.encode(), body.encode(), "sha256"))[:_SIGNATURE]


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")
