"""Writes one JSON line for each check, with what `rolegate replay` needs.

A line never holds a token. Of a call's arguments, it holds only a refused address or object, the
allowed ones if the settings ask for them, and in a dry run those that the catalog binds or that
an approval compares.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _json
from threading import Lock

from rolegate.app.checks import Outcome
from rolegate.app.logs.common import (
    LogSettings,
    details,
    is_unenforced,
    masked,
    name_of,
    part,
    user_of,
)
from rolegate.app.logs.line_writer import BUFFER_BYTES, LineWriter
from rolegate.app.logs.losses import Reserve
from rolegate.decision.partial import PolicyView
from rolegate.model import limits
from rolegate.model.addresses import unicode_domain
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.errors import Error, Malformed
from rolegate.model.logged_call import FORMAT, digest, key_paths, read_arguments, templates_of
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request
from rolegate.store.source import Logger

_SHORT_GROUPS = 512  # a list of groups up to this many bytes is written on every line
_GROUPS_PERIOD = 300  # seconds, after which a longer list is written again
_MOST_LISTED = 10_000
_END = f',"format":{FORMAT}}}\n'


class FileLog(LineWriter):
    """Appends to a file or to standard output. Any thread may record."""

    def __init__(self, settings: LogSettings, log: Logger) -> None:
        target, self._objects = settings.target, settings.objects
        try:
            super().__init__("decision log", sys.__stdout__ if target == "-" else target, log)
        except OSError as error:
            raise Error(f"cannot write the decision log {target}: {error.strerror}") from None
        self._lock = Lock()  # so that no line overtakes the one that lists its groups
        self._listed: set[tuple[str, str]] = set()  # users, with the digests of their groups
        self._period = (0, 0)
        self._reserve = Reserve(BUFFER_BYTES // 4)

    def record(self, policy: PolicyView, outcomes: Sequence[Outcome]) -> None:
        now = str(time.time_ns())
        head = f'{{"time":"{_second(now[:-9])}.{now[-9:-3]}Z","revision":"{policy.revision}"'
        with self._lock:
            lines = [self._line(head, policy.catalog, outcome) for outcome in outcomes]
            text, waiting = "".join(lines), len(self._buffer)
            if not waiting or self._reserve.is_spared(len(text), BUFFER_BYTES - waiting):
                self.write(masked(text).encode())
                return
            for outcome, line in zip(outcomes, lines, strict=True):
                with self._changed:
                    room = BUFFER_BYTES - len(self._buffer)
                    if self._reserve.admits(user_of(outcome), len(line), room):
                        self.write(masked(line).encode())
                    else:
                        self._note(1, "its reader is not keeping up")

    async def reopen_if_rotated(self) -> None:
        self.follow_rotation()

    def _line(self, head: str, catalog: Catalog, outcome: Outcome) -> str:
        if isinstance(outcome, Malformed):
            # Any field of a malformed check might be a secret in the wrong place.
            return f'{head},"allowed":false,"code":"malformed"}}\n'
        request, refusal = outcome.request, outcome.refusal
        caller = request.caller
        who = f'"user":{_json(caller.user)}'
        if credential := caller.credential:
            who += f',"{credential.kind}":{_json(credential.id)}'
            if credential.addresses is not None:
                who += part("allowlist", sorted(credential.addresses))
        if caller.scopes is not None:
            who += part("scopes", sorted(caller.scopes))
        if caller.groups:
            who += self._groups(caller)

        rest = '"allowed":true' if refusal is None else f'"allowed":false,"code":"{refusal.code}"'
        rest += details(catalog, outcome, self._objects)
        if request.audit_only and is_unenforced(outcome):
            rest += _arguments(catalog, request, outcome.entry)
        if request.approved:
            rest += ',"recheck":true' if request.recheck else ',"approved":true'
        if outcome.entry and outcome.entry.rates:
            rest += part("limits", [*map(str, outcome.entry.rates)])
        if request.resolved:
            rest += _resolved(catalog, request)
        if request.kind == "resource":
            rest += f',"templates":"{templates_of(catalog)}"'
        if request.call_id:
            rest += f',"call_id":"{request.call_id}"'
        return (
            f'{head},"caller":{{{who}}},"workspace":{_json(request.workspace)},'
            f'"{request.kind}":{_json(name_of(outcome))},{rest}{_END}'
        )

    def _groups(self, caller: Caller) -> str:
        """Logs all the caller's groups, since a replay against a draft policy may need any of them.

        A long list is written once in a while, and other lines refer to it by its digest.
        """
        whole = part("groups", names := list(caller.groups))
        if len(whole) <= _SHORT_GROUPS:
            return whole
        period = int(time.time()) // _GROUPS_PERIOD, self.gaps
        if period != self._period or len(self._listed) >= _MOST_LISTED:
            self._period, self._listed = period, set()
        listed = caller.user, digest(names)
        short = f',"groups_digest":"{listed[1]}"'
        if listed in self._listed:
            return short
        self._listed.add(listed)
        return short + whole


@lru_cache(maxsize=1)
def _second(seconds: str) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(int(seconds)))


def _arguments(catalog: Catalog, request: Request, entry: Entry | None) -> str:
    if entry is None or not key_paths(entry):
        return ""
    _, arguments = catalog.find(request.kind, request.name, request.arguments)
    # If the front end trimmed the arguments without these selectors, their values are unknown.
    known = entry if request.covers_selectors(entry) else Entry("", (), entry.addresses)
    if known.approval and request.selectors is not None:
        known = replace(known, approval=None)
    text = part("arguments", read_arguments(known).prune(arguments))
    # How the front end treats these two values decides the verdict on them.
    flags = ',"exact_booleans":true' if request.exact_booleans and "false" in text else ""
    flags += ',"drops_empty":true' if request.drops_empty and '""' in text else ""
    return text + part("bound", [*key_paths(known)]) + flags


def _one_by_one(catalog: Catalog, resolved: Sequence[ObjectAccess]) -> Iterator[ObjectAccess]:
    """Splits a string of several values, since only a single one has a canonical spelling."""
    for one in resolved:
        split = catalog.objects[one.kind].split if one.kind in catalog.objects else None
        parts = split(one.object) if split else ()
        yield from [one._replace(object=text) for text in parts] or [one]


def _resolved(catalog: Catalog, request: Request) -> str:
    """Logs the objects that the handler looked up.

    Outside a dry run each value is canonical or null, which keeps free text and the queries of URLs
    out of the log.
    """
    logged: list[object] = []
    for kind, given, access in _one_by_one(catalog, request.resolved):
        value: str | None = given[: limits.OBJECT_TEXT + 1]
        if not request.audit_only:
            # A domain that is not ASCII is slow to read, and only a decision limits their number.
            readable = (kind == ADDRESS or kind in catalog.objects) and not unicode_domain(given)
            value = catalog.type_of(kind).canonical(given) if readable else None
        logged.append((kind[: limits.NAME + 1], value, access))
    return part("resolved", logged)
