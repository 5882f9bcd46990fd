"""A call as the decision log records it. The log's writer and its reader share this module."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Literal, NamedTuple

from rolegate.common.selectors import Tree
from rolegate.model.approval_rule import Threshold
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.rates import Rate
from rolegate.model.request import ObjectAccess, Request, uses_of

FORMAT = 2  # an entry with no format does not record scopes, allowlists or resolved values
# Marks an entry in which a front end reports a call's outcome, as opposed to a check.
REPORTED = ',"reported":true'

# The keys that lead to a bound value: ("attachments", "path") for `attachments?[].path`. Pruning
# goes by the keys alone.
KeyPath = tuple[str, ...]
Part = Literal["names", "groups", "scopes", "allowlist", "resolved", "arguments"]


class Verdict(NamedTuple):
    code: str  # "allowed", "malformed" or a refusal's
    kind: str = ""
    value: str = ""  # the address or object that was not granted


@dataclass(slots=True)
class LoggedCall:
    time: datetime
    request: Request  # a resource is named by its catalog entry
    verdict: Verdict
    lacks: set[Part]  # the parts of the call that the entry did not record
    bound: frozenset[KeyPath] | None  # what the arguments were pruned for; None if not logged
    templates: str  # for a resource, `templates_of` the catalog at the time
    rates: tuple[Rate, ...] = ()  # the tool's limit at the time


def key_paths(entry: Entry) -> dict[KeyPath, str]:
    """Maps the key path of each argument that a check reads to its selector or name."""
    return {tuple(step.key for step in one.steps): one.selector for one in _read(entry)}


def read_arguments(entry: Entry) -> Tree:
    """Returns the tree of the entry's bindings, and of the thresholds of its approval."""
    return Tree(one.steps for one in _read(entry)) if entry.approval else entry.tree


def _read(entry: Entry) -> tuple[Binding | Threshold, ...]:
    return *entry.bindings, *(entry.approval.over if entry.approval else ())


def objects_used(catalog: Catalog, request: Request) -> tuple[ObjectAccess, ...]:
    """Returns the canonical addresses and objects that an allowed call uses."""
    entry, arguments = catalog.find(request.kind, request.name, request.arguments)
    uses = uses_of(catalog, entry, request, arguments) if entry else []
    for use in uses:
        if use.unread:
            use.read()
    return tuple(dict.fromkeys(ObjectAccess(u.kind, u.value or "", u.access) for u in uses))


def templates_of(catalog: Catalog) -> str:
    """Returns a digest that two catalogs share only if they match every URI to the same entry."""
    return digest([*sorted(catalog.resources), "", *sorted(catalog.withheld)])


def digest(names: Iterable[str]) -> str:
    return sha256(json.dumps(list(names)).encode()).hexdigest()[:20]
