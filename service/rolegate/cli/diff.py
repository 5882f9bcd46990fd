"""`rolegate diff`, and the report that `rolegate apply` prints too."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar, get_args

import typer
from rich.text import Text

from rolegate.analysis.access_diff import ToolChange
from rolegate.analysis.conditions import approval_words, conditions_json, limit_words
from rolegate.analysis.diff import Affected, Diff, Effect, EndChange, EntryChange, Section, compare
from rolegate.analysis.pattern_diff import GrantChange
from rolegate.analysis.subjects import Subject
from rolegate.cli.shared.options import Everything, Json, flag
from rolegate.cli.shared.output import out, print_json, print_problems, working
from rolegate.cli.shared.policies import (
    policy_of,
    read_database,
    read_directory,
    read_policy_folder,
)
from rolegate.common.text import printable
from rolegate.decision.directory import NO_DIRECTORY, Directory
from rolegate.decision.linking import link
from rolegate.decision.policy import Policy
from rolegate.model import expiry
from rolegate.model.addresses import READ
from rolegate.model.catalog import KINDS, Entry, EntryName, Kind
from rolegate.model.errors import Error
from rolegate.model.objects import ADDRESS
from rolegate.model.problems import InvalidPolicy
from rolegate.model.wording import counted, in_a_list, some_of

_MOST_GROUPS = 30
_MOST_NAMES = 3
_MOST_CHANGES = 10
_SIGNS = {"gains": ("+", "green"), "loses": ("-", "red")}
_SECTIONS: tuple[Section, ...] = get_args(Section)

_T = TypeVar("_T")


class _Group(NamedTuple):
    heading: str
    lines: list[tuple[str, str]]  # (verb, words)


class _Section(NamedTuple):
    title: str
    groups: list[_Group]
    more: str


def diff(
    old: Annotated[
        str, typer.Argument(help="The policy before: a folder or a database URL.", metavar="OLD")
    ],
    new: Annotated[
        str, typer.Argument(help="The policy after: a folder or a database URL.", metavar="NEW")
    ],
    # Not ROLEGATE_DATABASE: comparing two folders must not need a database unless it is asked to.
    database: Annotated[
        str | None,
        flag(
            "--database URL",
            "Count the members of this database's directory groups. Default: those of OLD or "
            "else NEW, if it is a database.",
            envvar="ROLEGATE_DIFF_DATABASE",
        ),
    ] = None,
    everything: Everything = False,
    markdown: Annotated[bool, flag("--markdown", "Print Markdown, for a pull request.")] = False,
    json: Json = False,
) -> None:
    """It compares what people may do, and not the text, so reordering a file or renaming a
    permission changes nobody's access. A line about a group applies to everyone whose sign-in puts
    them in that group. The group's known members are listed too. Both sides get the same directory,
    and a suspended person is listed with what they would gain or lose once resumed.

    It also lists who gains by a protection that is removed, or by a looser limit or approval.

    "from TIME" marks a change that takes effect only when a g2 line expires. "only together with
    another role or group" marks a change that has no effect alone, such as a grant to a group that
    has no role. Each section shows 30 changes, unless you pass --all or --json.
    """
    (before, of_old), (after, of_new) = _policy(old, "OLD"), _policy(new, "NEW")
    directory = read_directory(database) if database else of_old or of_new or NO_DIRECTORY
    with working("Comparing the policies"):
        found = compare(link(before, directory), link(after, directory))
    if json:
        print_json(as_json(found))
    elif markdown:
        print(_as_markdown(found, everything))
    else:
        out.print(as_text(found, everything))
    raise typer.Exit(1 if found.different else 0)


def _policy(source: str, side: str) -> tuple[Policy, Directory | None]:
    """Returns the rules and, for a database, its directory."""
    is_url = "://" in source
    folder = read_database(source) if is_url else read_policy_folder(Path(source), side)
    try:
        return policy_of(folder), folder.directory if is_url else None
    except InvalidPolicy as error:
        print_problems(error.problems, err=True)
        raise Error(f"{side} is invalid, so nothing was compared") from None


def as_text(diff: Diff, everything: bool) -> Text:
    text = Text()
    for section in _Wording(_plain, everything).sections(diff):
        text.append(f"{section.title}\n", "bold")
        for group in section.groups:
            text.append(f"  {group.heading}\n")
            for verb, words in group.lines:
                sign, colour = _SIGNS.get(verb, (verb, "yellow"))
                text.append(f"    {sign} {words}\n", colour)
        text.append(f"  {section.more}\n\n" if section.more else "\n")
    return text.append(_summary(diff), "bold")


def _as_markdown(diff: Diff, everything: bool) -> str:
    lines = [f"**{_summary(diff)}**"]
    for section in _Wording(_code, everything).sections(diff):
        lines += ["", f"### {section.title}", ""]
        for group in section.groups:
            lines.append(f"- {group.heading}")
            lines += [f"  - **{verb}** {words}" for verb, words in group.lines]
        lines += [f"- {section.more}"] if section.more else []
    return "\n".join(lines)


def _plain(name: str) -> str:
    return printable(in_a_list(name), 2000)


def _code(name: str) -> str:
    """Puts a name in a Markdown code span, so that it cannot become markup, a link or a mention."""
    name = printable(name, 2000)
    fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
    return f"{fence} {name} {fence}" if "`" in name else f"`{name}`"


def _summary(diff: Diff) -> str:
    if not diff.different:
        return "No one's access changes."
    gain = {who.subject for effect, people in diff.effects if effect.gains for who in people}
    lose = {who.subject for effect, people in diff.effects if effect.loses for who in people}
    losers = _counted(lose) if any(s.is_group for s in gain | lose) else f"{len(lose):,}"
    parts = [
        f"{_counted(gain)} {'gains' if len(gain) == 1 else 'gain'} access",
        f"{losers} {'loses' if len(lose) == 1 else 'lose'} access",
    ]
    if diff.ends:
        parts.append(counted(len(diff.ends), "end date changes", "end dates change"))
    read_only = diff.read_only_added or diff.read_only_removed
    tables = diff.kinds or diff.admin or diff.renamed or diff.keys or diff.protections
    if diff.catalog or tables or diff.groups is not None or read_only:
        parts.append("and the catalog changes")
    return ", ".join(parts) + "."


def _counted(subjects: Collection[Subject]) -> str:
    groups = sum(subject.is_group for subject in subjects)
    parts = [counted(len(subjects) - groups, "member")] if len(subjects) > groups else []
    parts += [counted(groups, "group")] if groups else []
    return " and ".join(parts) or "0 members"


def _written(moment: datetime | None) -> str | None:
    return expiry.written(moment) if moment else None


class _Wording:
    """Puts a diff into words. `name` escapes each name for the output format."""

    def __init__(self, name: Callable[[str], str], everything: bool) -> None:
        self._name = name
        self._everything = everything

    def sections(self, diff: Diff) -> Iterator[_Section]:
        catalog = [*self._settings(diff), *map(self._catalog, self._first(diff.catalog))]
        if read_only := self._signed(diff.read_only_added, diff.read_only_removed):
            catalog.append(_Group('what "read only" gives an app', read_only))
        sections = [("Catalog", catalog, len(diff.catalog))]
        for section in _SECTIONS:
            effects = [pair for pair in diff.effects if pair[0].section == section]
            groups = [self._effect(*pair) for pair in self._first(effects)]
            if section == "tools" and any(diff.non_members):
                groups.insert(
                    0, _Group("anyone who is not a member", self._tools(diff.non_members))
                )
            sections.append((section.title(), groups, len(effects)))
        sections.append(("End dates", [*map(self._end, self._first(diff.ends))], len(diff.ends)))
        for title, groups, size in sections:
            hidden = 0 if self._everything else size - _MOST_GROUPS
            more = f"and {counted(hidden, 'more change')}, which --all shows" if hidden > 0 else ""
            if groups:
                yield _Section(title, groups, more)

    def _first(self, items: Sequence[_T]) -> Sequence[_T]:
        return items if self._everything else items[:_MOST_GROUPS]

    def _all(self, names: Sequence[object]) -> str:
        return ", ".join(self._name(str(name)) for name in names)

    def _some(self, names: Sequence[str]) -> str:
        return some_of([*map(self._name, names)], None if self._everything else _MOST_NAMES)

    def _effect(self, effect: Effect, people: list[Affected]) -> _Group:
        times = (("from", _written(effect.start)), ("until", _written(effect.until)))
        when = " ".join(f"{word} {moment}" for word, moment in times if moment)
        how = "only together with another role or group" if effect.conditional else ""
        terms, change = ", ".join(filter(None, (when, how))), effect.change
        lines = self._tools(change) if isinstance(change, ToolChange) else self._grants(change)
        return _Group(self._people(people, f", {terms}" if terms else ""), lines)

    def _people(self, people: list[Affected], terms: str) -> str:
        workspaces = {who.workspace for who in people}
        moves = {(who.before, who.after) for who in people}
        before, after = next(iter(moves))
        if all(was == now for was, now in moves):
            held = sorted({role for was, _ in moves for role in was})
            roles = f" ({self._some(held) or 'no role'})"
        elif len(moves) == 1:
            roles = f" ({self._all(before) or 'no role'} → {self._all(after) or 'no role'})"
        else:
            roles = ""
        subjects = [who.subject for who in people]
        if len(workspaces) > 1:
            pairs = [f"{self._name(str(w.subject))} in {self._name(w.workspace)}" for w in people]
            names = some_of(pairs, None if self._everything else _MOST_NAMES)
            return f"{_counted(subjects)} of {len(workspaces):,} workspaces{roles}{terms}: {names}"
        where, names = self._name(people[0].workspace), self._some([*map(str, subjects)])
        if len(people) == 1:
            return f"{names} in {where}{roles}{terms}"
        return f"{_counted(subjects)} of {where}{roles}{terms}: {names}"

    def _signed(self, gained: Sequence[object], lost: Sequence[object]) -> list[tuple[str, str]]:
        both = ("gains", gained), ("loses", lost)
        return [(verb, self._all(names)) for verb, names in both if names]

    def _tools(self, change: ToolChange) -> list[tuple[str, str]]:
        if change.joined or change.left:
            return [("gains" if change.joined else "loses", "membership, by which grants count")]
        lines = self._signed(change.gained, change.lost)
        for verb, names in self._signed(change.loosened, change.tightened):
            how = "looser" if verb == "gains" else "stricter"
            lines.append((verb, f"calls of {names}, by a {how} limit or approval"))
        return lines

    def _grants(self, changes: Sequence[GrantChange]) -> list[tuple[str, str]]:
        by_move: dict[tuple[str, str], list[str]] = {}
        for change in sorted(changes, key=lambda change: not change.gain):
            move = {change.before, change.after}
            what = "read and write" if READ not in move else "read" if None in move else "write"
            what += " on" if change.kind == ADDRESS else f" on {self._name(change.kind)}"
            which = self._name(change.pattern)
            if change.indirect:
                which += " (in other spellings, or through a value that reaches it)"
            if change.excepted:
                which += f" (apart from {self._some(change.excepted)})"
            by_move.setdefault(("gains" if change.gain else "loses", what), []).append(which)
        most = None if self._everything else _MOST_CHANGES
        return [(verb, f"{what} {some_of(on, most)}") for (verb, what), on in by_move.items()]

    def _end(self, change: EndChange) -> _Group:
        workspace, subject, held, before, after = change
        heading = f"{self._name(held)} of {self._name(str(subject))} in {self._name(workspace)}"
        sides = (f"until {_written(end)}" if end else "with no end" for end in (before, after))
        return _Group(heading, _was_and_now(*sides))

    def _settings(self, diff: Diff) -> Iterator[_Group]:
        if diff.groups is not None:
            sides = ("false", "true") if diff.groups else ("true", "false")
            yield _Group(self._name("groups"), _was_and_now(*sides))
        for kind, *types in diff.kinds:
            lines = _was_and_now(*(name and f"of type {name}" for name in types))
            yield _Group(f"kind {self._name(kind)}", lines)
        for kind, added, removed in diff.protections:
            both = ("now protected:", added), ("no longer protected:", removed)
            lines = [(verb, self._some(patterns)) for verb, patterns in both if patterns]
            yield _Group(f"kind {self._name(kind)}", lines)
        for what, changes in (
            ("admin", diff.admin),
            ("renamed", diff.renamed),
            ("keys", diff.keys),
        ):
            for key, *values in changes:
                lines = _was_and_now(*(value and self._name(value) for value in values))
                yield _Group(f"{what} {self._name(key)}", lines)

    def _catalog(self, change: EntryChange) -> _Group:
        entry, *sides = change
        lines = _was_and_now(*(self._needs(side) if side else None for side in sides))
        return _Group(self._name(str(entry)), lines)

    def _needs(self, tool: Entry) -> str:
        bound = [f"{access} on {self._name(name)}" for name, access in tool.addresses]
        bound += (
            f"{b.access} on {self._name(b.kind)} {self._name(b.selector)}"
            + f" ({b.depth})" * (b.depth != "unknown")
            for b in tool.objects
        )
        parts = [
            f"requires {self._all(tool.requires)}" if tool.requires else "public",
            f"checks {', '.join(bound) or 'no address or object'}",
            "asks to confirm" if tool.confirm else "",
            f"limit {limit_words(tool.rates)}" if tool.rates else "",
            approval_words(tool.approval, self._name) if tool.approval else "",
            f"disabled: {self._name(tool.disabled)}" if tool.disabled else "",
        ]
        return "; ".join(filter(None, parts))


def _was_and_now(*sides: str | None) -> list[tuple[str, str]]:
    before, after = sides
    lines = ("was:" if after else "removed:", before), ("now:" if before else "new:", after)
    return [(verb, words) for verb, words in lines if words]


def as_json(diff: Diff) -> dict[str, object]:
    def effects(wanted: Callable[[Effect], object]) -> dict[str, object]:
        return {
            section: [
                _effect(e, who) for e, who in diff.effects if e.section == section and wanted(e)
            ]
            for section in _SECTIONS
        }

    return {
        "different": diff.different,
        "catalog": [
            change.entry._asdict() | {"before": _tool(change.before), "after": _tool(change.after)}
            for change in diff.catalog
        ],
        "kinds": [change._asdict() for change in diff.kinds],
        "protections": [change._asdict() for change in diff.protections],
        "admin": [change._asdict() for change in diff.admin],
        "renamed": [change._asdict() for change in diff.renamed],
        "keys": [change._asdict() for change in diff.keys],
        "groups": None
        if diff.groups is None
        else {"before": not diff.groups, "after": diff.groups},
        "read_only": {"added": diff.read_only_added, "removed": diff.read_only_removed},
        "non_members": _tool_change(diff.non_members),
        **effects(lambda effect: not (effect.conditional or effect.start)),
        "later": effects(lambda effect: effect.start and not effect.conditional),
        "conditional": effects(lambda effect: effect.conditional),
        "end_dates": [
            _subject(workspace, subject)
            | {"held": held, "before": _written(before), "after": _written(after)}
            for workspace, subject, held, before, after in diff.ends
        ],
    }


def _tool(tool: Entry | None) -> object:
    return tool and {
        "requires": tool.requires,
        "addresses": dict(tool.addresses),
        "objects": {b.selector: f"{b.kind}:{b.access}{b.stated_depth}" for b in tool.objects},
        "confirm": tool.confirm,
        "disabled": tool.disabled or None,
        **conditions_json(tool.rates, tool.approval),
    }


def _effect(effect: Effect, people: list[Affected]) -> dict[str, object]:
    def who(groups: bool) -> object:
        return [
            _subject(workspace, subject) | {"roles_before": before, "roles_after": after}
            for workspace, subject, before, after in people
            if subject.is_group == groups
        ]

    change = effect.change
    if not isinstance(change, ToolChange):
        report: dict[str, object] = {"changes": [*map(_grant_change, change)]}
    else:
        report = _tool_change(change)
    times = {"from": _written(effect.start), "until": _written(effect.until)}
    return report | {"people": who(False), "groups": who(True)} | times


def _grant_change(change: GrantChange) -> dict[str, object]:
    return {key: value for key, value in change._asdict().items() if value is not False}


def _tool_change(change: ToolChange) -> dict[str, object]:
    def by_kind(some: Sequence[EntryName]) -> object:
        found = {kind: [one.name for one in some if one.kind == kind] for kind in get_args(Kind)}
        return {f"{kind}s": names for kind, names in found.items() if names or kind in KINDS}

    terms = {"loosened": change.loosened, "tightened": change.tightened}
    report = {"gained": by_kind(change.gained), "lost": by_kind(change.lost)}
    return report | {key: by_kind(some) for key, some in terms.items() if some}


def _subject(workspace: str, subject: Subject) -> dict[str, object]:
    return {"group" if subject.is_group else "user": subject.name, "workspace": workspace}
