"""The call that Why? is asked about, as a URL's query holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlencode

from rolegate.client.requests import access_number
from rolegate.common.selectors import Step, parse
from rolegate.console import _words
from rolegate.console._screen import Screen
from rolegate.v1.analysis_pb2 import Binding, ExplainResponse, GetMatrixResponse, MatrixEntry
from rolegate.v1.policy_pb2 import KIND_PERMISSION


@dataclass(frozen=True, slots=True)
class Call:
    """Holds only what the form shows, so that no verdict rests on a value which is out of sight."""

    user: str
    kind: str  # "tool", "prompt", "resource" or "permission"
    entry: MatrixEntry  # with a binding for each argument that bears on the verdict
    uri: str
    arguments: dict[str, str]  # each with its values on a line each
    looked_up: dict[str, str]  # the kind, object and access that the tool finds by itself
    confirmed: bool
    approved: bool
    via: str  # "key:ID", "app:ID" or ""
    groups: str
    back: str  # the query of the list in Activity that led here

    @classmethod
    def read(cls, screen: Screen, entries: Sequence[MatrixEntry]) -> "Call":
        """Activity links here with what the log has: the refused value, but not the arguments."""
        user, (kind, name) = screen.param("user"), _entry_named(screen.param("tool"))
        entry = _with_arguments(entries, kind, name)
        # A browser sends the old tool's fields along with the choice of a new one.
        is_same = screen.param("fields_of") in ("", f"{kind}:{name}")

        def own(field: str) -> str:
            return screen.param(field) if is_same else ""

        arguments = {one.argument: own(f"arg.{one.argument}") for one in entry.bindings}
        looked_up = {"kind": own("kind") or "address", "object": own("object")}
        looked_up["access"] = "write" if own("access") == "write" else "read"
        if (argument := own("argument")) in arguments:
            arguments[argument], looked_up["object"] = looked_up["object"], ""
        # Likewise, it sends the old person's key or app.
        via = screen.param("via") if screen.param("owner") in ("", user) else ""
        holder, _, credential = via.partition(":")
        has_via = holder in ("key", "app") and credential and "credentials" in screen.access.tasks
        return cls(
            user,
            kind,
            entry,
            own("uri") if kind == "resource" else "",
            arguments,
            looked_up,
            confirmed=entry.confirm and bool(own("confirmed")),
            approved=entry.HasField("approval") and bool(own("approved")),
            via=via if has_via else "",
            groups=screen.param("groups") if screen.access.has_groups and not has_via else "",
            back=screen.param("back"),
        )

    @property
    def choice(self) -> str:
        return self.entry.name and f"{self.kind}:{self.entry.name}"

    def url(self, screen: Screen, page: str = "why", *more: tuple[str, str]) -> str:
        """Returns the URL of a page about this call. It leaves out what Activity said of it."""
        fields: dict[str, Any] = {"user": self.user, "tool": self.choice, "uri": self.uri}
        fields |= {f"arg.{name}": values for name, values in self.arguments.items()}
        fields |= self.looked_up if self.looked_up["object"] else {}
        fields |= {"confirmed": self.confirmed, "approved": self.approved}
        fields |= {"via": self.via, "groups": self.groups, "back": self.back}
        return _extended(screen.url(page, **fields), more)

    def activity_url(self, screen: Screen) -> str:
        """Anyone can write `back` into a link, so it only ever gives filters to this one page."""
        if not (self.back and "audit" in screen.access.tasks):
            return ""
        filters = [field for field in parse_qsl(self.back) if field[0] != "workspace"]
        return _extended(screen.url("activity"), filters)

    async def explain(self, screen: Screen) -> ExplainResponse | None:
        """Returns None if the call is not chosen yet, or is invalid, as `screen.error` says."""
        if not (self.user and self.entry.name):
            return None
        arguments: dict[str, Any] = {}
        for binding in self.entry.bindings:
            if values := _lines(self.arguments[binding.argument]):
                _put(arguments, _steps(binding), values)
        looked_up = self.looked_up | {"access": access_number(self.looked_up["access"])}
        holder, _, credential = self.via.partition(":")
        answer: ExplainResponse | None = await screen.search(
            "Explain",
            user=self.user,
            tool=self.uri or self.entry.name,
            kind=_words.KINDS[self.kind],
            arguments=arguments,
            resolved_objects=[looked_up] if looked_up["object"] else [],
            confirmed=self.confirmed,
            approved=self.approved,
            key_id=credential if holder == "key" else "",
            app=credential if holder == "app" else "",
            groups=_lines(self.groups),
            plain_words=True,
        )
        return answer


def entries_in(matrix: GetMatrixResponse) -> list[MatrixEntry]:
    """Returns all that can be asked about, including the permissions that code checks."""
    permissions = (MatrixEntry(name=one.name, kind=KIND_PERMISSION) for one in matrix.permissions)
    return [*matrix.entries, *permissions]


def _entry_named(choice: str) -> tuple[str, str]:
    """Splits a choice such as "prompt:summarize" into kind and name. The default is a tool."""
    kind, _, name = choice.partition(":")
    return (kind, name) if kind in _words.KINDS else ("tool", choice)


def _with_arguments(entries: Sequence[MatrixEntry], kind: str, name: str) -> MatrixEntry:
    found = (one for one in entries if (_words.kind(one.kind), one.name) == (kind, name))
    entry = next(found, MatrixEntry(name=name))
    if kind == "resource":  # its arguments are parts of its URI
        del entry.bindings[:]
        return entry
    for threshold in entry.approval.over:  # it decides whether the call needs approval
        if all(threshold.selector != one.argument for one in entry.bindings):
            entry.bindings.add(argument=threshold.selector, selector=True)
    return entry


def _extended(url: str, fields: Sequence[tuple[str, str]]) -> str:
    return f"{url}&{urlencode(fields)}" if fields else url


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _steps(binding: Binding) -> Sequence[Step]:
    return (binding.selector and parse(binding.argument)) or [Step(binding.argument)]


def _put(arguments: dict[str, Any], steps: Sequence[Step], values: list[str]) -> None:
    """Adds `values` to `arguments`, at the path where the selector's `steps` will find them."""
    (key, _, lists), *rest = steps
    held: Any = {} if rest else values if lists or len(values) > 1 else values[0]
    for _ in range(lists if rest else lists - 1):
        held = [held]
    inner = arguments.setdefault(key, held)
    while rest and isinstance(inner, list):
        inner = inner[0]
    if rest and isinstance(inner, dict):
        _put(inner, rest, values)
