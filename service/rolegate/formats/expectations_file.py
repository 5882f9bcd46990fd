"""Reads expectations.toml.

A mistake in the file must never make a test pass. So unknown keys are errors, any tool that a test
does not list must be refused, and a call that should be refused must name the refusal code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, get_args

from rolegate.formats.toml_file import Keys, TomlFile
from rolegate.model import expiry, limits, names
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, EntryName, Kind
from rolegate.model.decision import CALLER_CODES, RefusalCode
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.request import ObjectAccess, Request

EXPECTATIONS = "expectations.toml"
VERSION = 1
ALLOWED = "allowed"

_LISTS = tuple(f"{kind}s" for kind in KINDS)
_CALLER_KEYS = ("user", "workspace", "member", "scopes", "asserted_groups", "at")
_TEST_KEYS = ("name", *_CALLER_KEYS, "groups", *_LISTS, "calls")
_CALLED: tuple[Kind, ...] = get_args(Kind)
_CALL_KEYS = (*_CALLED, "arguments", "objects", "confirmed", "approved", "expect")
# These depend on earlier calls, and a test has none. Each comes with what to do instead.
_UNTESTABLE = {
    "rate_limited": 'write "allowed", which stands for a call within the limit',
    "approval_denied": 'write "approval_required", or "allowed" with approved = true',
}
# A test's caller has no key and no app.
_RESULTS = (
    ALLOWED,
    *(code for code in get_args(RefusalCode) if code not in (*CALLER_CODES, *_UNTESTABLE)),
)
_OBJECTS = 'write objects = [{ kind = "KIND", object = "TEXT", access = "read" }]'
_NO_SUCH_GROUP = "add a [groups.NAME] table of tools, or write asserted_groups for the user's own"

_Table = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ExpectedCall:
    request: Request
    result: str  # ALLOWED or a refusal's code
    line: int


@dataclass(frozen=True, slots=True)
class Expectation:
    """What one user may do in one workspace. Every entry not in `listed` must be refused."""

    name: str
    line: int
    caller: Caller
    workspace: str
    member: bool
    listed: tuple[EntryName, ...]
    calls: tuple[ExpectedCall, ...]
    at: datetime | None  # the instant by which `g2` lines are judged, if not the present


def read_expectations(text: str) -> list[Expectation]:
    """Parses the tests. Raises InvalidPolicy if the file has any error."""
    return _Reader(EXPECTATIONS, text).expectations()


class _Reader(TomlFile):
    def expectations(self) -> list[Expectation]:
        document = self.parse()
        version = document.get("version", VERSION)
        if type(version) is not int:
            self.report(("version",), "version is not a whole number", f"write version = {VERSION}")
        elif version != VERSION:
            message = f"this release reads only version {VERSION}"
            self.report(("version",), message, f"upgrade rolegate, or write version = {VERSION}")
            self.finish()
        self.known_keys((), document, ("version", "groups", "tests"))
        tables = self.table(document, "groups")
        groups = {name: self._group(("groups", name), table) for name, table in tables.items()}
        tests = [self._test(*test, groups) for test in self._tables((), document, "tests")]
        if not tests and not self.problems:
            self.report((), "there are no tests", "add a [[tests]] table for each")
        self.finish()
        return tests

    def _group(self, keys: Keys, group: object) -> list[EntryName]:
        if not isinstance(group, dict):
            fix = 'write [groups.NAME], then tools = ["TOOL"]'
            self.report(keys, "a group is not a table", fix)
            return []
        self.known_keys(keys, group, _LISTS)
        return self._entries(keys, group)

    def _test(self, keys: Keys, test: _Table, groups: dict[str, list[EntryName]]) -> Expectation:
        self.known_keys(keys, test, _TEST_KEYS)
        user = self._text(keys, test, "user", names.user)
        workspace = self._text(keys, test, "workspace", names.workspace)
        name = f"{user} in {workspace}"
        if "name" in test:
            name = self._text(keys, test, "name", lambda text: names.label(text, "name"))
        if not test.keys() & {"groups", *_LISTS}:
            fix = 'add tools = ["TOOL"], or tools = [] if everything is refused'
            self.report(keys, "this test does not say what is allowed", fix)
        listed = self._entries(keys, test)
        for group in self._strings(keys, test, "groups"):
            if group not in groups:
                fix = self.did_you_mean(group, groups) or _NO_SUCH_GROUP
                self.report((*keys, "groups"), f"unknown group {quoted(group)}", fix, group)
            listed += groups.get(group, [])
        scopes = frozenset(self._strings(keys, test, "scopes")) if "scopes" in test else None
        caller = Caller(user, scopes, groups=self._asserted(keys, test))
        return Expectation(
            name,
            self.locate(keys),
            caller,
            workspace,
            self.flag(keys, test, "member", default=True),
            tuple(dict.fromkeys(listed)),
            tuple(self._call(*c, caller, workspace) for c in self._tables(keys, test, "calls")),
            self._instant((*keys, "at"), test["at"]) if "at" in test else None,
        )

    def _asserted(self, keys: Keys, test: _Table) -> list[str]:
        groups, here = self._strings(keys, test, "asserted_groups"), (*keys, "asserted_groups")
        for group in groups:
            self.valid(here, names.group, group)
        if len(groups) > limits.GROUPS:
            self.report(here, f"groups are over the limit of {limits.GROUPS:,}", "list fewer")
        return groups

    def _instant(self, keys: Keys, value: object) -> datetime | None:
        try:
            return expiry.instant(value.isoformat() if isinstance(value, date) else str(value))
        except Malformed as error:
            self.report(keys, str(error), "write at = 2027-01-02 or at = 2027-01-02T09:00:00Z")
            return None

    def _call(self, keys: Keys, call: _Table, caller: Caller, workspace: str) -> ExpectedCall:
        self.known_keys(keys, call, _CALL_KEYS)
        kind, *others = [kind for kind in _CALLED if kind in call] or [KINDS[0]]
        if others:
            self.report(keys, f"this call has both {kind} and {others[0]}", "write two calls")
        name = self._text(keys, call, kind)
        result = self._text(keys, call, "expect")
        if result in _UNTESTABLE:
            message = f"{result} depends on earlier calls, so no test can expect it"
            self.report((*keys, "expect"), message, _UNTESTABLE[result])
        elif result and result not in _RESULTS:
            fix = f"write one of {', '.join(_RESULTS)}"
            self.report((*keys, "expect"), f"unknown result {quoted(result)}", fix)
        arguments = call.get("arguments", {})
        if not isinstance(arguments, dict):
            fix = 'write arguments = { from = "ADDRESS" }'
            self.report((*keys, "arguments"), "arguments is not a table", fix)
        elif kind == "resource" and arguments:
            self.report((*keys, "arguments"), "a resource has no arguments", "put them in its URI")
        elif kind == "permission" and arguments:
            self.report((*keys, "arguments"), "a permission has no arguments", _OBJECTS)
        asked = Request(caller, workspace, name, arguments, kind=kind, selectors=None)
        asked.drops_empty = True  # as the guard and the proxy do
        asked.confirmed = self.flag(keys, call, "confirmed")
        asked.approved = self.flag(keys, call, "approved")
        asked.resolved = self._objects((*keys, "objects"), call.get("objects", []))
        return ExpectedCall(asked, result, self.locate(keys))

    def _objects(self, keys: Keys, value: object) -> list[ObjectAccess]:
        """Reads the objects that a handler would look up, or that `Can` is asked about."""
        found = []
        for one in value if isinstance(value, list) else [None]:
            match one:
                case {
                    "kind": str(kind),
                    "object": str(text),
                    "access": "read" | "write" as access,
                    **rest,
                } if not rest:
                    found.append(ObjectAccess(kind, text, access))
                case _:
                    self.report(
                        keys, "objects is not a list of objects with their access", _OBJECTS
                    )
        return found

    def _entries(self, keys: Keys, table: _Table) -> list[EntryName]:
        return [EntryName(k, name) for k in KINDS for name in self._strings(keys, table, f"{k}s")]

    def _tables(self, keys: Keys, table: _Table, key: str) -> list[tuple[Keys, _Table]]:
        value = table.get(key, [])
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            return [((*keys, key, number), item) for number, item in enumerate(value)]
        header = "tests.calls" if keys else "tests"
        self.report((*keys, key), f"{key} is not a list of tables", f"write [[{header}]] over each")
        return []

    def _strings(self, keys: Keys, table: _Table, key: str) -> list[str]:
        value = table.get(key, [])
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return value
        self.report((*keys, key), f"{key} is not a list of names", f'write {key} = ["NAME"]')
        return []

    def _text(self, keys: Keys, table: _Table, key: str, check: Callable[[str], str] = str) -> str:
        value = table.get(key)
        if isinstance(value, str) and value.strip():
            self.valid((*keys, key), check, value)
            return value
        if value is not None:
            self.report((*keys, key), f"{key} is empty or not text", f'write {key} = "…"')
        else:
            self.report(keys, f"{key} is missing", f'add {key} = "…"')
        return ""
