"""Reads the calls in a decision log, one line at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, get_args

import webencodings

from rolegate.formats.lines import split_lines
from rolegate.model.addresses import READ, WRITE
from rolegate.model.callers import Caller, Credential
from rolegate.model.catalog import Kind
from rolegate.model.logged_call import FORMAT, LoggedCall, Part, Verdict
from rolegate.model.objects import ADDRESS
from rolegate.model.rates import parse_rate
from rolegate.model.request import ObjectAccess, Request

# Why a line is skipped: it is not a decision, it cannot be read, or its check was malformed.
Skip = Literal["other", "damaged", "malformed"]

_LONGEST_LINE = 4 * 1024 * 1024  # more than any entry
_START = '{"time":'
_MASKED = re.compile(r"rg[a-z]_\.\.\.").search  # how the log masks a likely secret


class LogReader:
    def __init__(self) -> None:
        self.skipped: Counter[Skip] = Counter()
        self._groups: dict[str, list[str]] = {}  # by digest

    def calls(self, chunks: Iterable[bytes]) -> Iterator[LoggedCall]:
        """Yields the logged checks. The bytes are read as UTF-8, unless a BOM says otherwise."""
        for line in _lines(chunks):
            found = self._read(line)
            if isinstance(found, LoggedCall):
                yield found
            elif found:
                self.skipped[found] += 1

    def _read(self, line: str) -> LoggedCall | Skip | None:
        """Parses a line. Returns None for an outcome that a front end reported."""
        try:
            # A log collector may add a prefix, and concatenated files have BOMs in the middle.
            entry = json.loads(line[line.index("{") :])
        except (ValueError, RecursionError):
            return "damaged" if _START in line or _START.startswith(line) else "other"
        if not entry.keys() >= {"time", "revision", "allowed"}:
            return "other"
        if entry.get("reported"):
            return None
        if entry.get("code") == "malformed":
            return "malformed"
        if "\ufffd" in line:  # undecodable bytes, since the log is written in ASCII
            return "damaged"
        try:
            return self._call(entry, masked=_MASKED(line) is not None)
        except (ValueError, TypeError, KeyError, RecursionError):
            return "damaged"

    def _call(self, entry: dict[str, Any], masked: bool) -> LoggedCall:
        lacks: set[Part] = set()
        if "format" not in entry:
            lacks |= {"scopes", "resolved"}
        elif entry["format"] != FORMAT:
            raise ValueError

        def part(name: Part, holder: dict[str, Any]) -> Any:
            value = holder.get(name)
            if name in holder and (value is None or (masked and _MASKED(json.dumps(value)))):
                lacks.add(name)
                return None
            return value

        who = _typed(entry["caller"], dict)
        (kind,) = (kind for kind in get_args(Kind) if kind in entry)
        user, workspace, name = _texts([who["user"], entry["workspace"], entry[kind]])
        if masked and _MASKED(f"{user} {workspace} {name}"):
            lacks.add("names")

        caller = Caller(user, _set(part("scopes", who)), groups=_texts(part("groups", who) or []))
        if (digest := who.get("groups_digest")) and "groups" not in lacks:
            if caller.groups:
                self._groups[digest] = list(caller.groups)
            elif digest in self._groups:
                caller.groups = self._groups[digest]
            else:
                lacks.add("groups")
        if "key" in who or "app" in who:
            held: Literal["key", "app"] = "app" if "app" in who else "key"
            allowlist = _set(part("allowlist", who))
            caller.credential = Credential(user, held, "", (workspace,), None, allowlist)

        request = Request(caller, workspace, name, kind=kind, selectors=None)
        request.arguments = _typed(part("arguments", entry) or {}, dict)
        request.confirmed = entry.get("confirmed") is True
        request.recheck = entry.get("recheck") is True
        request.approved = request.recheck or entry.get("approved") is True
        request.exact_booleans = entry.get("exact_booleans") is True
        request.drops_empty = entry.get("drops_empty") is True
        call_id = _typed(entry.get("call_id", ""), str)
        # Different ids look the same once masked.
        request.call_id = "" if _MASKED(call_id) else call_id
        resolved = _typed(part("resolved", entry) or [], list)
        if any(value is None for _, value, _ in resolved):
            lacks.add("resolved")
        else:
            request.resolved = [_object(*_texts(used)) for used in resolved]

        bound = None
        if entry.get("enforced") is False:
            bound = frozenset(tuple(_texts(keys)) for keys in entry.get("bound") or ())
        time = datetime.fromisoformat(entry["time"])
        if time.tzinfo is None:
            raise ValueError
        rates = tuple(filter(None, map(parse_rate, _texts(entry.get("limits", [])))))
        templates = entry.get("templates", "")
        return LoggedCall(time, request, _verdict(entry), lacks, bound, templates, rates)


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decodes the chunks, and yields the lines that are not blank."""
    rest = ""
    for text in webencodings.iter_decode(chunks, "utf-8", errors="replace")[0]:
        *lines, rest = split_lines(rest + text)
        rest = rest[:_LONGEST_LINE]
        yield from filter(str.strip, lines)
    yield from filter(str.strip, [rest])


def _verdict(entry: dict[str, Any]) -> Verdict:
    if _typed(entry["allowed"], bool):
        return Verdict("allowed")
    if "address" in entry:
        return Verdict(*_texts([entry["code"], ADDRESS, entry["address"]]))
    return Verdict(*_texts([entry["code"], entry.get("kind", ""), entry.get("object", "")]))


def _object(kind: str, value: str, access: str) -> ObjectAccess:
    return ObjectAccess(kind, value, {"read": READ, "write": WRITE}[access])


def _set(value: object) -> frozenset[str] | None:
    return None if value is None else frozenset(_texts(value))


def _texts(value: object) -> list[str]:
    texts: list[str] = _typed(value, list)
    "".join(texts)  # raises TypeError for anything but text
    return texts


def _typed(value: object, wanted: type) -> Any:
    if not isinstance(value, wanted):
        raise TypeError
    return value
