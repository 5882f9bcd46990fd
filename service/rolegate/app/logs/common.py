"""What the decision logs share: their settings and their fields.

JSON is built by hand, since json.dumps would cost more than the decision does.
"""

import json
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as json_text
from typing import Final

from rolegate.model import limits
from rolegate.model.catalog import Catalog
from rolegate.model.decision import CALLER_CODES, Decision
from rolegate.model.errors import Error, Malformed
from rolegate.model.logged_call import REPORTED, objects_used
from rolegate.store.credentials.secret import SECRET

DATABASE: Final = "database"
RETENTION_DAYS, LONGEST_RETENTION = 30, 36_500
PART_BYTES = 128 * 1024  # a longer list is logged as null, which keeps a line under 1 MiB

_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class LogSettings:
    target: str  # a file, "-" for standard output, or DATABASE
    objects: bool  # whether the addresses and objects of an allowed call are logged
    retention_days: int


def log_settings(target: str | None, objects: bool, days: int | None) -> LogSettings | None:
    """Returns None if no log is kept. Raises Error for a setting that would have no effect."""
    if days is not None and target != DATABASE:
        raise Error(f'a retention needs the decision log "{DATABASE}"')
    if days is not None and not (type(days) is int and 1 <= days <= LONGEST_RETENTION):
        raise Error(f"a retention is a whole number of days, from 1 to {LONGEST_RETENTION:,}")
    if objects and target is None:
        raise Error("logging objects needs a decision log")
    return None if target is None else LogSettings(target, objects, days or RETENTION_DAYS)


def user_of(outcome: Decision | Malformed) -> str:
    return "" if isinstance(outcome, Malformed) else outcome.request.caller.user


def is_unenforced(decision: Decision) -> bool:
    """Returns whether this is a dry run, in which the call goes ahead whatever the verdict."""
    refusal = decision.refusal
    return decision.request.audit_only and not (refusal and refusal.code in CALLER_CODES)


def masked(text: str) -> str:
    """Hides anything that looks like a secret, such as a key that was sent as a user's name."""
    return SECRET.sub(r"\1...", text) if SECRET.search(text) else text


def logged_name(name: str) -> str:
    """Shortens a long name. It masks first, since a secret that is cut in two would be missed."""
    return name if len(name) <= limits.NAME else masked(name[: 2 * limits.NAME])[: limits.NAME]


def name_of(decision: Decision) -> str:
    """Returns the name to log. For a resource that is its catalog entry, since a URI holds data."""
    if decision.request.kind != "resource":
        return logged_name(decision.request.name)
    return logged_name(decision.entry.name) if decision.entry else ""


def details(catalog: Catalog, decision: Decision, objects: bool) -> str:
    """Returns the optional fields as JSON members, each with a comma before it."""
    request, refusal, entry = decision.request, decision.refusal, decision.entry
    text = ""
    if request.reported:
        text = REPORTED
        if refusal and refusal.arguments:
            text += part("argument", refusal.arguments[0])
    elif refusal is None:
        if objects and entry and (entry.looks_at_call or request.resolved):
            used = objects_used(catalog, request)
            text = part("objects", used) if used else ""
    elif refusal.address:
        text = f',"address":{json_text(refusal.address)}'
    elif refusal.kind:
        text = f',"kind":{json_text(refusal.kind)}'
        if refusal.object:
            text += f',"object":{json_text(refusal.object)}'
    if request.audit_only and is_unenforced(decision):
        text += ',"enforced":false'
    if request.confirmed:
        text += ',"confirmed":true'
    return text


def part(key: str, value: object) -> str:
    """Returns `,"key":value` in JSON, with null for a value that is too long."""
    text = _compact(value)
    return f',"{key}":{text if len(text) <= PART_BYTES else "null"}'
