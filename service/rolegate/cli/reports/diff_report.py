"""A diff as text, as Markdown and as JSON."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rich.text import Text

from rolegate.analysis.diff import AddressChange, AffectedMember, Diff, EntryChange, ToolChange
from rolegate.model.addresses import READ
from rolegate.model.catalog import KINDS, Entry, EntryName
from rolegate.model.names import printable
from rolegate.model.wording import counted, some_of

NO_CHANGE = "No one's access changes."
MOST_GROUPS = 30
_MOST_NAMES = 3
_MOST_CHANGES = 10
_SIGNS = {"gains": ("+", "green"), "loses": ("-", "red")}

_T = TypeVar("_T")


class _Group(NamedTuple):
    heading: str
    lines: list[tuple[str, str]]  # (verb, words)


class _Section(NamedTuple):
    title: str
    groups: list[_Group]
    more: str


def as_text(diff: Diff, everything: bool) -> Text:
    text = Text()
    for section in _Wording(lambda name: printable(name, 2000), everything).sections(diff):
        text.append(f"{section.title}\n", "bold")
        for group in section.groups:
            text.append(f"  {group.heading}\n")
            for verb, words in group.lines:
                sign, colour = _SIGNS.get(verb, (verb, "yellow"))
                text.append(f"    {sign} {words}\n", colour)
        text.append(f"  {section.more}\n\n" if section.more else "\n")
    return text.append(_summary(diff), "bold")


def as_markdown(diff: Diff, everything: bool) -> str:
    lines = [f"**{_summary(diff)}**"]
    for section in _Wording(_code, everything).sections(diff):
        lines += ["", f"### {section.title}", ""]
        for group in section.groups:
            lines.append(f"- {group.heading}")
            lines += [f"  - **{verb}** {words}" for verb, words in group.lines]
        lines += [f"- {section.more}"] if section.more else []
    return "\n".join(lines)


def _code(name: str) -> str:
    """Nothing in a code span is markup, a link or a mention."""
    name = printable(name, 2000)
    fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
    return f"{fence} {name} {fence}" if "`" in name else f"`{name}`"


def _summary(diff: Diff) -> str:
    if not diff.different:
        return NO_CHANGE
    moves = [(bool(c.gained), bool(c.lost), people) for c, people in diff.tools] + [
        (any(c.gain for c in changes), not all(c.gain for c in changes), people)
        for changes, people in diff.addresses
    ]
    gain = len({who.user for gains, _, people in moves if gains for who in people})
    lose = len({who.user for _, loses, people in moves if loses for who in people})
    catalog = diff.catalog or diff.read_only_added or diff.read_only_removed
    return (
        f"{counted(gain, 'member gains', 'members gain')} access, "
        f"{counted(lose, 'loses', 'lose')} access"
        f"{', and the catalog changes' if catalog else ''}."
    )


class _Wording:
    """Sentences in which every name has passed through `name`."""

    def __init__(self, name: Callable[[str], str], everything: bool) -> None:
        self._name = name
        self._everything = everything

    def sections(self, diff: Diff) -> Iterator[_Section]:
        catalog = [self._catalog(change) for change in self._first(diff.catalog)]
        if read_only := self._signed(diff.read_only_added, diff.read_only_removed):
            catalog.append(_Group('what "read only" gives an app', read_only))
        tools = [_Group(self._people(p), self._tools(c)) for c, p in self._first(diff.tools)]
        if any(diff.non_members):
            tools.insert(0, _Group("anyone who is not a member", self._tools(diff.non_members)))
        addresses = [
            _Group(self._people(people), self._addresses(changes))
            for changes, people in self._first(diff.addresses)
        ]
        for title, groups, size in (
            ("Catalog", catalog, len(diff.catalog)),
            ("Tools", tools, len(diff.tools)),
            ("Addresses", addresses, len(diff.addresses)),
        ):
            hidden = 0 if self._everything else size - MOST_GROUPS
            more = f"and {counted(hidden, 'more change')}, which --all shows" if hidden > 0 else ""
            if groups:
                yield _Section(title, groups, more)

    def _first(self, items: Sequence[_T]) -> Sequence[_T]:
        return items if self._everything else items[:MOST_GROUPS]

    def _all(self, names: Sequence[object]) -> str:
        return ", ".join(self._name(str(name)) for name in names)

    def _some(self, names: Sequence[str]) -> str:
        return some_of([*map(self._name, names)], None if self._everything else _MOST_NAMES)

    def _people(self, people: list[AffectedMember]) -> str:
        workspaces = {who.workspace for who in people}
        moves = {(who.before, who.after) for who in people}
        before, after = next(iter(moves))
        if all(was == now for was, now in moves):
            roles = f" ({self._some(sorted({role for was, _ in moves for role in was}))})"
        elif len(moves) == 1:
            roles = f" ({self._all(before) or 'no role'} → {self._all(after) or 'no role'})"
        else:
            roles = ""
        if len(workspaces) > 1:
            pairs = [f"{self._name(who.user)} in {self._name(who.workspace)}" for who in people]
            names = some_of(pairs, None if self._everything else _MOST_NAMES)
            return f"{len(people):,} members of {len(workspaces):,} workspaces{roles}: {names}"
        where, users = self._name(people[0].workspace), self._some([who.user for who in people])
        if len(people) == 1:
            return f"{users} in {where}{roles}"
        return f"{len(people):,} members of {where}{roles}: {users}"

    def _signed(self, gained: Sequence[object], lost: Sequence[object]) -> list[tuple[str, str]]:
        both = ("gains", gained), ("loses", lost)
        return [(verb, self._all(names)) for verb, names in both if names]

    def _tools(self, change: ToolChange) -> list[tuple[str, str]]:
        return self._signed(change.gained, change.lost)

    def _addresses(self, changes: Sequence[AddressChange]) -> list[tuple[str, str]]:
        by_move: dict[tuple[str, str], list[str]] = {}
        for change in sorted(changes, key=lambda change: not change.gain):
            move = {change.before, change.after}
            what = "read and write" if READ not in move else "read" if None in move else "write"
            which = self._name(change.pattern)
            if change.excepted:
                which += f" (apart from {self._some(change.excepted)})"
            by_move.setdefault(("gains" if change.gain else "loses", what), []).append(which)
        most = None if self._everything else _MOST_CHANGES
        return [(verb, f"{what} on {some_of(on, most)}") for (verb, what), on in by_move.items()]

    def _catalog(self, change: EntryChange) -> _Group:
        entry, before, after = change
        sides = ("was:" if after else "removed:", before), ("now:" if before else "new:", after)
        lines = [(verb, self._needs(tool)) for verb, tool in sides if tool]
        return _Group(self._name(str(entry)), lines)

    def _needs(self, tool: Entry) -> str:
        bound = ", ".join(f"{access} on {self._name(name)}" for name, access in tool.addresses)
        permissions = f"requires {self._all(tool.requires)}" if tool.requires else "public"
        return f"{permissions}; checks {bound or 'no address'}"


def as_json(diff: Diff) -> dict[str, object]:
    return {
        "different": diff.different,
        "catalog": [
            change.entry._asdict() | {"before": _tool(change.before), "after": _tool(change.after)}
            for change in diff.catalog
        ],
        "read_only": {"added": diff.read_only_added, "removed": diff.read_only_removed},
        "non_members": _tool_change(diff.non_members),
        "tools": [_tool_change(change) | {"people": _who(p)} for change, p in diff.tools],
        "addresses": [
            {"changes": [change._asdict() for change in changes], "people": _who(people)}
            for changes, people in diff.addresses
        ],
    }


def _tool(tool: Entry | None) -> object:
    return tool and {"requires": tool.requires, "addresses": dict(tool.addresses)}


def _tool_change(change: ToolChange) -> dict[str, object]:
    def by_kind(some: Sequence[EntryName]) -> object:
        return {f"{kind}s": [e.name for e in some if e.kind == kind] for kind in KINDS}

    return {"gained": by_kind(change.gained), "lost": by_kind(change.lost)}


def _who(people: list[AffectedMember]) -> object:
    return [
        {"user": user, "workspace": workspace, "roles_before": before, "roles_after": after}
        for workspace, user, before, after in people
    ]
