"""Converts history events to the JSON in which they are stored, and back.

A rule is `{"type": "rule", "cells": [...]}`. Any other event has its type name and its fields,
except for `workspace` and `user`, which are columns of its entry. In an entry about several users,
an `InGroup` has its `user` too.
"""

import json
from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from rolegate.model import invitations, people, scim, waiting_calls  # noqa: F401  they fill TYPES
from rolegate.model.errors import Malformed
from rolegate.model.events import RULE, TYPES, BaseEvent, Event, Text
from rolegate.model.restrictions import Restrictions
from rolegate.model.rules import Model, Rule, parse_rule

Json = dict[str, Any]

_IN_COLUMNS = ("workspace", "user")
_MODEL_BY_WIDTH: dict[int, Model] = {5: "addresses", 6: "objects"}  # of a "p" line


def encode(event: Event) -> Json:
    if not isinstance(event, BaseEvent):
        return {"type": RULE, "cells": event.cells()}
    names = (field.name for field in fields(event) if field.name not in _IN_COLUMNS)
    return {"type": event.type_name} | {name: _encoded(getattr(event, name)) for name in names}


def decode(stored: Json, workspace: str, user: str) -> Event:
    """Returns a `Text` for a rule that is not valid, and for a type that a newer release added."""
    if stored["type"] == RULE:
        rule = rule_of(cells := tuple(stored["cells"]))
        return rule if rule and rule.cells() == cells else Text(workspace, ", ".join(cells))
    if (event_type := TYPES.get(stored["type"])) is None:
        return Text(workspace, json.dumps(stored), redacted=stored["type"])
    given = {"user": user} | stored | {"workspace": workspace}
    values = {field.name: given[field.name] for field in fields(event_type) if field.name in given}
    return event_type(**{name: _decoded(value, workspace, user) for name, value in values.items()})


def rule_of(cells: Sequence[str]) -> Rule | None:
    """Returns the rule with these cells, whichever file it belongs in, or None if it is invalid."""
    model = _MODEL_BY_WIDTH.get(len(cells), "roles") if cells[0] == "p" else "roles"
    try:
        return parse_rule(model, cells)
    except Malformed:
        return None


def _encoded(value: object) -> object:
    if isinstance(value, Restrictions):
        time = value.expire_time
        return value.columns() | {"expire_time": time and time.astimezone(UTC).isoformat()}
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, datetime):
        return {"time": value.astimezone(UTC).isoformat()}
    return encode(value) if isinstance(value, BaseEvent) else value


def _decoded(value: Any, workspace: str, user: str) -> Any:
    match value:
        case list():
            return tuple(_decoded(item, workspace, user) for item in value)
        case {"time": time}:
            return datetime.fromisoformat(time)
        case {"type": _}:
            return decode(value, workspace, user)
        case {"scopes": scopes, "addresses": addresses, "expire_time": time}:
            return Restrictions(
                None if scopes is None else frozenset(scopes),
                None if addresses is None else frozenset(addresses),
                time and datetime.fromisoformat(time),
            )
    return value
