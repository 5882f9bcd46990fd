"""Reads catalog.toml, and reports all of its problems at once."""

from datetime import timedelta
from typing import Any

from rolegate.common import durations, selectors
from rolegate.common.uri_templates import parameters_of, variables_of
from rolegate.formats.toml_file import Keys, TomlFile
from rolegate.model import names, numbers, rates
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.approval_rule import ApprovalRule, Threshold
from rolegate.model.catalog import TASKS, Admin, Binding, Catalog, Entry, Task
from rolegate.model.depth import Depth, implied_depth
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS, ADDRESS_TYPE, TYPES, Family, ObjectType
from rolegate.model.problems import InvalidPolicy
from rolegate.model.protections import protectable
from rolegate.model.rules import storable_pattern
from rolegate.model.templates import check_uri

CATALOG = "catalog.toml"

_SETTINGS = ("workspace_noun", "read_only", "groups")
_TABLES = ("permissions", "objects", "tools", "prompts", "resources", "admin", "renamed", "keys")
_ENTRY_KEYS = (
    "requires",
    "public",
    "addresses",
    "objects",
    "confirm",
    "disabled",
    "limit",
    "approval",
)
_OBJECTS_EXAMPLE = 'write objects = { path = "file:read" }'
_STATED_DEPTHS: dict[str, Depth] = {"shallow": "shallow", "deep": "deep"}


def read_catalog(text: str) -> Catalog:
    """Parses the catalog. Raises InvalidPolicy if it has any error."""
    return _Reader(text).catalog()


def catalog_if_valid(text: str | None) -> Catalog | None:
    try:
        return read_catalog(text) if text else None
    except InvalidPolicy:
        return None


def permissions_only(text: str) -> Catalog | None:
    """Returns just the permissions of an invalid catalog, if possible, for spelling hints."""
    file = TomlFile(CATALOG, text)
    try:
        permissions = file.table(file.parse(), "permissions")
    except InvalidPolicy:
        return None
    return Catalog(dict.fromkeys(permissions, ""), {}) if permissions else None


class _Reader(TomlFile):
    def __init__(self, text: str) -> None:
        super().__init__(CATALOG, text)
        self._permissions: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        self._kinds = [ADDRESS]
        self._types: dict[str, ObjectType] = {}

    def catalog(self) -> Catalog:
        document = self.parse()
        self.known_keys((), document, (*_SETTINGS, *_TABLES))
        for name, label in self.table(document, "permissions").items():
            self.valid(("permissions", name), names.name, name, "permission")
            self._permissions[name] = self._words(("permissions", name), label, "a label")
        self._read_renamed(self.table(document, "renamed"))
        noun = document.get("workspace_noun", "mailbox")
        catalog = Catalog(
            permissions=self._permissions,
            groups=self.flag((), document, "groups"),
            objects=self._objects(document),
            tools=self._entries(document, "tools"),
            prompts=self._entries(document, "prompts"),
            resources=self._entries(document, "resources"),
            read_only=frozenset(self._list(("read_only",), document.get("read_only", []))),
            workspace_noun=self._words(("workspace_noun",), noun, "workspace_noun"),
            admin=self._admin(self.table(document, "admin")),
            renamed=self._renamed,
            max_key_age=self._max_key_age(self.table(document, "keys")),
        )
        if not self.problems and not (catalog.tools or catalog.prompts or catalog.resources):
            self.report((), "the catalog has no tools", "add a [tools.NAME] table for each")
        self.finish()
        return catalog

    def _objects(self, document: dict[str, Any]) -> dict[str, ObjectType]:
        types = self._types
        for kind, written in self.table(document, "objects").items():
            path = ("objects", kind)
            self.valid(path, names.name, kind, "kind")
            self._kinds.append(kind)
            table = written if isinstance(written, dict) else {"type": written}
            self.known_keys(path, table, ("type", "protected"))
            name = table.get("type")
            if kind == ADDRESS:
                self.report(path, f'the kind "{ADDRESS}" is built in', "remove the line")
            elif isinstance(name, str) and name in TYPES:
                types[kind] = self._protected(path, TYPES[name], table.get("protected", []))
            elif kind in _SETTINGS:
                self.report(path, f"{kind} stands inside [objects]", "move it to the top")
            else:
                fix = self.did_you_mean(str(name), TYPES) or f"the types are {', '.join(TYPES)}"
                self.report(path, f"kind {quoted(kind)} has an unknown type", fix)
        return types

    def _protected(self, path: Keys, type_: ObjectType, written: object) -> ObjectType:
        here, patterns = (*path, "protected"), []
        for text in written if isinstance(written, list) else [written]:
            try:
                if not isinstance(text, str):
                    raise Malformed("a protected pattern is not in quotes")
                canonical = type_.pattern(storable_pattern(text))
                patterns.append(protectable(type_.family, canonical))
            except Malformed as error:
                fix = f"write a pattern of the type {type_.name}, or remove it"
                self.report(here, str(error), fix, str(text))
        return type_.protecting(patterns)

    def _read_renamed(self, table: dict[str, Any]) -> None:
        steps = {old: new for old, new in table.items() if isinstance(new, str)}
        for old, new in table.items():
            path = ("renamed", old)
            self.valid(path, names.name, old, "permission")
            if old not in steps:
                fix = "move it to the top" if old in _SETTINGS else 'write "OLD" = "NEW", in quotes'
                self.report(path, f"{quoted(old)} is not renamed to one permission", fix)
            elif old in self._permissions:
                # Callers may still present the old name, so it cannot also mean something else.
                fix = 'write "OLD" = "NEW", and give no permission the old name'
                self.report(path, f"{quoted(old)} is renamed, but is still in [permissions]", fix)
            elif new not in self._permissions and new not in table:
                fix = self.did_you_mean(new, self._permissions) or "add it to [permissions]"
                self.report(path, f"unknown permission {quoted(new)}", fix)
            else:
                passed = {old}
                while new in steps and new not in self._permissions and new not in passed:
                    passed.add(new)
                    new = steps[new]
                if new in passed:
                    message = f"the renames of {quoted(old)} go round in a cycle"
                    self.report(path, message, "rename each old name to a present permission")
                elif new in self._permissions:
                    self._renamed[old] = steps[old] = new

    def _admin(self, table: dict[str, Any]) -> Admin:
        self.known_keys(("admin",), table, ("owner_role", *TASKS))
        permissions: dict[Task, str] = {}
        for task in TASKS:
            if isinstance(table.get(task), str):
                (permissions[task],) = self._list(("admin", task), [table[task]])
            elif task in table:
                fix = f'write {task} = "PERMISSION", or remove the line to close the task'
                self.report(("admin", task), f"{task} is not one permission", fix)
        path, owner = ("admin", "owner_role"), ""
        if "owner_role" in table:
            owner = self._words(path, table["owner_role"], "owner_role")
            if owner := owner.removeprefix(names.ROLE_PREFIX):
                self.valid(path, names.role, owner)
        elif permissions.keys() & {"members", "roles"}:
            message = "[admin] has no owner_role, so a workspace could lose its last owner"
            self.report(("admin",), message, 'write owner_role = "ROLE"')
        return Admin(owner, permissions)

    def _max_key_age(self, table: dict[str, Any]) -> timedelta | None:
        self.known_keys(("keys",), table, ("max_age",))
        if (written := table.get("max_age")) is None:
            return None
        if not (age := durations.parse(written) if isinstance(written, str) else None):
            wrong = f"is not {durations.FORM}" if age is None else "is zero"
            fix = 'write max_age = "90d", or remove the line for no limit'
            self.report(("keys", "max_age"), f"max_age {wrong}", fix)
        return age

    def _entries(self, document: dict[str, Any], section: str) -> dict[str, Entry]:
        entries = {}
        for name, entry in self.table(document, section).items():
            path = (section, name)
            if section == "resources":
                self.valid(path, check_uri, name)
            else:
                self.valid(path, names.name, name, section[:-1])
            if not isinstance(entry, dict):
                self.report(path, f"{quoted(name)} is not a table", f"write [{section}.NAME]")
                continue
            if dotted := [k for k in entry if k not in _ENTRY_KEYS and isinstance(entry[k], dict)]:
                fix = self.did_you_mean(dotted[0], _ENTRY_KEYS)
                fix = fix or f"quote a name with a dot: [{section}.{quoted(f'{name}.{dotted[0]}')}]"
                self.report((*path, dotted[0]), f"unknown key {quoted(dotted[0])}", fix)
                continue
            self.known_keys(path, entry, _ENTRY_KEYS)
            entries[name] = Entry(
                name,
                self._requires(path, entry),
                self._addresses(path, entry),
                self._bindings(path, entry),
                self._confirm(path, entry),
                self._disabled(path, entry),
                self._rates(path, entry),
                self._approval(path, entry),
            )
        return entries

    def _requires(self, path: Keys, entry: dict[str, Any]) -> tuple[str, ...]:
        what = f"{str(path[0])[:-1]} {quoted(str(path[1]))}"
        public = entry.get("public", False)
        choose = 'give it either requires = ["PERMISSION"] or public = true'
        if not isinstance(public, bool):
            message = f"{what}: public is not true or false"
            self.report((*path, "public"), message, "write it unquoted")
        elif public and "requires" in entry:
            self.report(path, f"{what} is public and also has requires", choose)
        elif not public and "requires" not in entry:
            self.report(path, f"{what} is not public and has no requires", choose)
        elif entry.get("requires") == []:
            self.report((*path, "requires"), f"{what} has an empty requires", choose)
        return self._list((*path, "requires"), entry.get("requires", []))

    def _addresses(self, path: Keys, entry: dict[str, Any]) -> tuple[tuple[str, Access], ...]:
        here = (*path, "addresses")
        example = 'write addresses = { from = "write" }'
        table = entry.get("addresses", {})
        if not isinstance(table, dict):
            self.report(here, "addresses is not a table", example)
            return ()
        for argument, access in table.items():
            self.valid(here, names.name, argument, "argument")
            if access not in (READ, WRITE):
                self.report(here, f'access to {quoted(argument)} is not "read" or "write"', example)
            self._require_variable(here, argument)
        return tuple(table.items())

    def _bindings(self, path: Keys, entry: dict[str, Any]) -> tuple[Binding, ...]:
        table = entry.get("objects", {})
        if not isinstance(table, dict):
            self.report((*path, "objects"), "objects is not a table", _OBJECTS_EXAMPLE)
            return ()
        found = (self._binding((*path, "objects", key), key, use) for key, use in table.items())
        bindings = list(filter(None, found))
        paths = [b for b in bindings if self._family(b.kind) == "path"]
        transfers = len(paths) > 1 and any(b.access == WRITE for b in paths)
        tool = str(path[1]) if path[0] == "tools" else ""
        return tuple(
            b._replace(depth=implied_depth(tool, b.selector, transfers=transfers))
            if b in paths and b.depth == "unknown"
            else b
            for b in bindings
        )

    def _binding(self, path: Keys, selector: str, use: object) -> Binding | None:
        self.valid(path, names.name, selector, "selector")
        self._require_variable(path, selector)
        kind, _, access = use.rpartition(":") if isinstance(use, str) else ("", "", "")
        if depth := _STATED_DEPTHS.get(access):
            kind, _, access = kind.rpartition(":")
        if (steps := selectors.parse(selector)) is None:
            fix = f'write up to {selectors.MOST_STEPS} steps, as in "attachments?[].path"'
            self.report(path, f"{quoted(selector)} is not a selector", fix)
        elif isinstance(use, dict) and use:
            fix = f"quote a selector with a dot: {quoted(f'{selector}.{next(iter(use))}')}"
            self.report(path, f"{quoted(selector)} is a table", fix)
        elif not kind or access not in (READ, WRITE):
            message = f'{quoted(selector)} is not bound as "KIND:read" or "KIND:write"'
            fix = _OBJECTS_EXAMPLE
            if kind.rpartition(":")[2] in (READ, WRITE):
                fix = 'only ":shallow" or ":deep" may follow the access'
            self.report(path, message, fix)
        elif kind not in self._kinds:
            fix = self.did_you_mean(kind, self._kinds) or "add it to [objects]"
            self.report(path, f"unknown kind {quoted(kind)}", fix)
        elif depth and self._family(kind) not in ("path", None):
            message = f"only a path can be {depth}, and the kind {quoted(kind)} has another type"
            self.report(path, message, f'remove ":{depth}"')
        else:
            needed: Access = READ if access == READ else WRITE
            return Binding(selector, steps, kind, needed, depth or "unknown")
        return None

    def _family(self, kind: str) -> Family | None:
        """Returns None if the kind's type is invalid, which has been reported."""
        type_ = ADDRESS_TYPE if kind == ADDRESS else self._types.get(kind)
        return type_.family if type_ else None

    def _require_variable(self, path: Keys, argument: str) -> None:
        """Reports a resource's binding that does not name a variable in its URI template."""
        if path[0] != "resources" or argument in variables_of(uri := str(path[1])):
            return
        # A query's parameter may be absent, or a list.
        name = argument.removesuffix("[]").removesuffix("?") if "objects" in path else argument
        if name not in parameters_of(uri):
            message = f"the URI has no variable {quoted(argument)}"
            self.report(path, message, "name one of its {variables}")

    def _confirm(self, path: Keys, entry: dict[str, Any]) -> bool:
        confirm = self.flag(path, entry, "confirm")
        if confirm and path[0] != "tools":
            self.report((*path, "confirm"), "only a tool can be confirmed", "remove the line")
        return confirm

    def _rates(self, path: Keys, entry: dict[str, Any]) -> tuple[rates.Rate, ...]:
        written = entry.get("limit", [])
        texts = written if isinstance(written, list) else [written]
        found = [rates.parse_rate(text) if isinstance(text, str) else None for text in texts]
        if not all(found) or ("limit" in entry and not found):
            message = f"limit is not 1 to {rates.MOST_CALLS:,} calls a second, minute, hour or day"
            self.report((*path, "limit"), message, 'write "20/hour", or ["5/minute", "100/day"]')
        return tuple(dict.fromkeys(filter(None, found)))

    def _approval(self, path: Keys, entry: dict[str, Any]) -> ApprovalRule | None:
        if (table := entry.get("approval")) is None:
            return None
        here, example = (*path, "approval"), 'write approval = { by = "PERMISSION" }'
        if path[0] != "tools" or entry.get("public"):
            message = "only a tool that is not public can need approval"
            self.report(here, message, "remove the line")
        if not isinstance(table, dict) or not table.get("by"):
            self.report(here, "approval does not say who approves", example)
            return None
        self.known_keys(here, table, ("by", "over"))
        by = self._list(
            (*here, "by"), [table["by"]] if isinstance(table["by"], str) else table["by"]
        )
        return ApprovalRule(by, self._thresholds(here, table["over"]) if "over" in table else ())

    def _thresholds(self, path: Keys, table: object) -> tuple[Threshold, ...]:
        here = (*path, "over")
        example = 'write over = { amount = 100 }, or { "order.total" = 99.5 }'
        if not isinstance(table, dict) or not table:
            self.report(here, "over is not a table of arguments and numbers", example)
            return ()
        found = []
        for selector, written in table.items():
            steps, most = selectors.parse(selector), numbers.number(written)
            if steps is None or most is None or most.startswith("-"):
                self.report(here, f"{quoted(selector)} is not an argument with a number", example)
            else:  # an absent value needs approval, so no step is optional
                required = tuple(step._replace(optional=False) for step in steps)
                found.append(Threshold(selector, required, most))
        return tuple(found)

    def _disabled(self, path: Keys, entry: dict[str, Any]) -> str:
        if entry.get("disabled", False) is False:
            return ""
        return self._words((*path, "disabled"), entry["disabled"], "the reason for disabled")

    def _list(self, path: Keys, value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.report(path, f"{path[-1]} is not a list of permissions", 'write ["PERMISSION"]')
            return ()
        for permission in value:
            if permission in self._renamed:
                fix = f"write {quoted(self._renamed[permission])}"
                self.report(path, f"permission {quoted(permission)} was renamed", fix, permission)
            elif permission not in self._permissions:
                fix = self.did_you_mean(permission, self._permissions) or "add it to [permissions]"
                self.report(path, f"unknown permission {quoted(permission)}", fix, permission)
        return tuple(dict.fromkeys(value))

    def _words(self, path: Keys, value: object, what: str) -> str:
        if not isinstance(value, str) or not value.strip():
            self.report(path, f"{what} is empty or not text", "write some words in quotes")
            return ""
        self.valid(path, names.label, value, what)
        return value
