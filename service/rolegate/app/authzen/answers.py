"""Encodes decisions and errors as AuthZEN's JSON."""

import json
from functools import lru_cache

from rolegate.app.checks import Outcome
from rolegate.model.decision import Refusal
from rolegate.model.errors import Malformed

_ALLOWED = b'{"decision":true}'
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encoded(value: object) -> bytes:
    return _to_json(value).encode()


def decision(outcome: Outcome) -> bytes:
    if isinstance(outcome, Malformed):
        return encoded({"decision": False, "context": error(400, str(outcome))})
    caller = outcome.request.caller
    user = caller.user if caller.credential else ""  # a token alone does not tell the front end
    if outcome.refusal is not None:
        return _refused(outcome.refusal, user)
    return b'{"decision":true,"context":{"user":%b}}' % encoded(user) if user else _ALLOWED


def error(status: int, message: str) -> dict[str, object]:
    return {"error": {"status": status, "message": message}}


def refusal_parts(refusal: Refusal) -> dict[str, object]:
    """Returns the refusal's fields that are not empty, named as in the gRPC message."""
    parts = {
        "code": refusal.code,
        "message": refusal.message,
        "roles": refusal.roles,
        "permission": refusal.permission,
        "missing_permissions": refusal.missing,
        "address": refusal.address,
        "access": refusal.access,
        "arguments": refusal.arguments,
        "selectors": refusal.selectors,
        "kind": refusal.kind,
        "object": refusal.object,
        "objects": [use._asdict() for use in refusal.objects],
    }
    return {name: part for name, part in parts.items() if part}


def _refused(refusal: Refusal, user: str) -> bytes:
    # A refusal that names an address or an object seldom repeats, so it is not cached.
    rare = refusal.address or refusal.object or refusal.objects
    context = (_context if rare else _kept_context)(refusal)
    owner = b'"user":%b,' % encoded(user) if user else b""
    return b'{"decision":false,"context":{%b%b}}' % (owner, context)


def _context(refusal: Refusal) -> bytes:
    """Encodes a refusal's fields without the braces around them."""
    return encoded(refusal_parts(refusal))[1:-1]


_kept_context = lru_cache(maxsize=1024)(_context)
