"""`rolegate who-can`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import MAXYEAR, UTC, datetime, timedelta
from itertools import groupby
from typing import Annotated

import typer

from rolegate.analysis import who_can as analysis
from rolegate.analysis.access_test import Allowed
from rolegate.analysis.conditions import approval_words, conditions_json, limit_words
from rolegate.analysis.past import Past
from rolegate.analysis.subjects import SOURCE_NAMES
from rolegate.analysis.who_can import Answer, Question
from rolegate.analysis.who_could import PastSearch
from rolegate.cli.shared.admin import past_time
from rolegate.cli.shared.options import Csv, Json, flag, with_flag_groups
from rolegate.cli.shared.output import errors, out, print_csv, print_json, print_table, working
from rolegate.cli.shared.people import named
from rolegate.cli.shared.policies import AccessSource
from rolegate.common.own_files import own_files
from rolegate.common.text import printable
from rolegate.model import expiry, names
from rolegate.model.catalog import Kind
from rolegate.model.errors import Error
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.spelling import require_known
from rolegate.model.wording import in_a_list, some_of
from rolegate.store.credentials import listing
from rolegate.store.sql import as_of, profiles
from rolegate.store.sql.sqlite_files import paths_of
from rolegate.store.sql.stored_policy import opened, require_workspace

_MOST_NAMED = 10
_CSV = (
    "user", "key or app", "roles", "through", "from", "to", "until", "addresses", "objects",
    "scopes", "allowlist", "note",
)  # fmt: skip
_NAME_COLUMNS = ("display name", "email")  # these come last, and only if someone has either


@with_flag_groups
def who_can(
    *,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    address: Annotated[
        str | None,
        typer.Argument(
            help="List only those who may use this address or object.", metavar="[VALUE]"
        ),
    ] = None,
    object_kind: Annotated[
        str | None, flag("--object-kind KIND", "The kind of VALUE, if the tool binds several.")
    ] = None,
    permission: Annotated[
        bool, flag("--permission", "TOOL is a permission, such as an approver's.")
    ] = False,
    at: Annotated[
        str | None,
        flag(
            "--at TIME",
            "Ask about the past: an instant (2027-01-03T09:00:00Z), a time ago (12h) or a whole "
            "UTC day (2027-01-03). Exits 2 if the answer is uncertain.",
        ),
    ] = None,
    include_former: Annotated[
        bool, flag("--include-former", "With --at, look into deleted workspaces of this name.")
    ] = False,
    as_csv: Csv = False,
    source: AccessSource,
    json: Json = False,
) -> None:
    """Suspended people are left out, with their keys and apps, and named below the list.

    With --at, a change counts from the time of its history entry, and a time in whole seconds
    includes the changes made in that second. For a whole day, the columns FROM and TO say when each
    row applied. UNTIL is when the access was due to expire.

    An answer about the past is uncertain if the history of this workspace or of "*" has a gap after
    that time. Changing rules with plain SQL leaves a gap, even if the change was undone. So does
    deleting history, restoring a dump or running SQLite's VACUUM.
    """
    if object_kind and address is None:
        raise Error("--object-kind needs a VALUE after the workspace")
    section: Kind = "permission" if permission else "tool"
    question = Question(tool, address, object_kind or "", "--object-kind", section)
    doubts: dict[str, str] = {}
    if at is None:
        answer = _present(source, question, workspace)
    else:
        past = _past(source, names.workspace(workspace), at, include_former)
        protected = own_files(source.policies, *paths_of(source.database))
        answer = PastSearch(past, question, protected).answer()
        doubts.update(past.doubts.items())
    with working("Asking about each member"):
        answer = answer._replace(holders=list(answer.holders))
    if (url := source.people_database) and not include_former:
        answer = _with_profiles(url, workspace, answer, in_notes=not json)
    if json:
        _print_as_json(answer, doubts)
    elif as_csv:
        _print_as_csv(answer, doubts, at is not None)
    else:
        _print_as_text(answer, doubts, tool, at is not None)
    raise typer.Exit(2 if doubts else 0 if answer.holders or answer.anyone else 1)


def _present(source: AccessSource, question: Question, workspace: str) -> Answer:
    policy = source.policy()
    tool, target = question.by(policy.catalog)
    require_known("workspace", workspace, policy.workspaces)
    credentials = []
    if url := source.people_database:
        with opened(url) as connection:
            credentials = listing.issued(connection, workspace)
    return analysis.who_can(policy, tool, workspace, target, credentials)


def _past(source: AccessSource, workspace: str, at: str, former: bool) -> Past:
    period, files = as_of.period_of(*_times(at)), None
    if source.rules_database() is None:
        files = source.policy()
    if files and not source.people_database:
        require_known("workspace", workspace, files.workspaces)
        return as_of.from_files(files, workspace, period)
    with working("Reading the history"), opened(source.database or "") as connection:
        loaded = as_of.Loaded(files, from_files=True) if files else None
        past = as_of.read_past(connection, workspace, period, loaded, former=former)
        require_workspace(connection, workspace, files.workspaces if files else ())
    return past


def _with_profiles(url: str, workspace: str, answer: Answer, *, in_notes: bool) -> Answer:
    """With `in_notes`, each suspended person's id is followed by their name and email."""
    users = [*(str(one.subject) for one in answer.holders), *answer.suspended]
    with opened(url) as connection:
        found = profiles.look_up(connection, ((workspace, user) for user in users))
    known = {profile.user: profile for profile in found.values()}
    holders = [one._replace(profile=known.get(str(one.subject))) for one in answer.holders]
    left_out = [
        named(in_a_list(user), known.get(user)) if in_notes else user for user in answer.suspended
    ]
    return answer._replace(holders=holders, suspended=left_out)


def _times(at: str) -> tuple[datetime, datetime | None]:
    start = past_time(at, "--at")
    is_a_day = re.fullmatch(r"\d{4}-\d\d-\d\d", at) and start.year < MAXYEAR
    if is_a_day:
        return start, start + timedelta(days=1)
    # Reports print whole seconds, and a time that is copied from one means after that change.
    return start if "." in at or start.microsecond else start.replace(microsecond=999_999), None


def _print_as_text(answer: Answer, doubts: Mapping[str, str], tool: str, past: bool) -> None:
    """`doubts` maps a code to each reason why the answer may be wrong."""
    able, partly, credentials = _sorted_out(answer.holders)
    name, was = printable(tool, 255), "was" if past else "is"
    for words in doubts.values():
        out.print(f"Uncertain: {printable(words, 2000)}.", style="bold yellow")
    gap = bool(doubts)
    for title, found in (
        ("", able),
        ("Only together with another role or group:\n", partly),
        ("Their keys and apps:\n", credentials),
    ):
        if found:
            out.print("\n" * gap + title, end="")
            _print_rows([_cells(one, answer.kinds) for one in found])
            gap = True
    if answer.anyone:
        out.print(f"{name} {was} public, so non-members {'had' if past else 'have'} it too.")
    elif answer.disabled:
        out.print(f"Nobody, since {name} {was} disabled: {printable(answer.disabled, 255)}")
    elif not answer.holders:
        out.print("Nobody, as far as is known." if doubts else "Nobody.")
    for note in _suspension_notes(answer, was, _MOST_NAMED):
        out.print(printable(f"{note[0].upper()}{note[1:]}.", 2000), style="yellow")
    if answer.confirm and (answer.holders or answer.anyone):
        out.print(f"The person {'had to' if past else 'must'} confirm each call.")
    for note in (
        _condition_notes(answer, was, _MOST_NAMED) if answer.holders or answer.anyone else ()
    ):
        out.print(printable(f"{note[0].upper()}{note[1:]}.", 2000))


def _condition_notes(answer: Answer, was: str, most: int | None) -> Iterator[str]:
    if answer.rates:
        yield f"each person's limit {was} {limit_words(answer.rates)}"
    if answer.approval:
        yield f"a call {'needs' if was == 'is' else 'needed'} {approval_words(answer.approval)}"
    if protected := some_of([" ".join(one) for one in answer.protected], most):
        yield f"protected, and so left out of wider grants: {protected}"


def _suspension_notes(answer: Answer, was: str, most: int | None) -> list[str]:
    if answer.workspace_suspended:
        return [f"the whole workspace {was} suspended"]
    some = some_of([*answer.suspended], most)
    return [f"left out while suspended, with any keys and apps: {some}"] if some else []


def _print_as_json(answer: Answer, doubts: Mapping[str, str]) -> None:
    able, partly, credentials = _sorted_out(answer.holders)
    protected = [{"kind": kind, "pattern": pattern} for kind, pattern in answer.protected]
    print_json(
        {
            "public": answer.public,
            "members": [_as_json(one) for one in able if not one.subject.is_group],
            "groups": [_as_json(one) for one in able if one.subject.is_group],
            "conditional": [*map(_as_json, partly)],
            "credentials": [*map(_as_json, credentials)],
            "confirm": answer.confirm,
            **conditions_json(answer.rates, answer.approval),
            **({"protected": protected} if protected else {}),
            "disabled": answer.disabled or None,
            "suspended": answer.suspended,
            "workspace_suspended": answer.workspace_suspended,
            "uncertainties": [{"code": code, "message": words} for code, words in doubts.items()],
        }
    )


def _print_as_csv(answer: Answer, doubts: Mapping[str, str], past: bool) -> None:
    """Notes about the whole answer get rows too, since the file may be read on its own."""
    notes = [f"uncertain: {words}" for words in doubts.values()]
    notes += ["the tool is public, so non-members have it too"] * answer.anyone
    notes += [f"the tool is disabled: {answer.disabled}"] * bool(answer.disabled)
    notes += _suspension_notes(answer, "was" if past else "is", None)
    notes += _condition_notes(answer, "was" if past else "is", None)
    rows = [{"note": note} for note in notes]
    for one in answer.holders:
        partly = {"note": "only together with another role or group"} if one.conditional else {}
        rows.append(_cells(one, answer.kinds) | partly)
    has_names = any(row.get(column) for row in rows for column in _NAME_COLUMNS)
    columns = (*_CSV, *_NAME_COLUMNS * has_names)
    print_csv([columns, *([row.get(column, "") for column in columns] for row in rows)])
    for words in doubts.values():
        errors.print(f"Uncertain: {printable(words, 2000)}.", style="bold yellow")


def _sorted_out(holders: Iterable[Allowed]) -> list[list[Allowed]]:
    """Splits holders into those with full access, those with a part of it, and keys and apps."""
    lists: list[list[Allowed]] = [[], [], []]
    for one in holders:
        lists[2 if one.credential else one.conditional].append(one)
    return lists


def _print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    """Prints a table, without the columns that are empty in every row."""
    columns = [column for column in _CSV + _NAME_COLUMNS if any(row.get(column) for row in rows)]
    header = [column.upper() for column in columns]
    print_table(header, ([row[column] or "-" for column in columns] for row in rows))


def _cells(one: Allowed, kinds: Sequence[str]) -> dict[str, str]:
    issued = one.credential
    return {
        "user": str(one.subject),
        "display name": one.profile.display_name if one.profile else "",
        "email": one.profile.email if one.profile else "",
        "key or app": f"{issued.kind} {issued.id}" if issued else "",
        "roles": ", ".join(one.roles) or "none",
        "through": ", ".join(_through(one)),
        "from": _written(one.start) or "",
        "to": _written(one.end) or "",
        "until": _written(one.until) or "",
        "addresses": _grants(one, [kind for kind in kinds if kind == ADDRESS]),
        "objects": _grants(one, [kind for kind in kinds if kind != ADDRESS]),
        "scopes": _listed(issued.scopes) if issued else "",
        "allowlist": _listed(issued.addresses) if issued else "",
        "note": "only the people listed, since SCIM manages it" if one.managed else "",
    }


def _through(one: Allowed) -> Iterator[str]:
    for group, places in groupby(one.sources, lambda place: place[0]):
        sources = [source for _, source in places]
        by = " and ".join(SOURCE_NAMES[source] for source in sources)
        yield in_a_list(GROUP_PREFIX + group) + ("" if sources == ["rule"] else f" (by {by})")


def _grants(one: Allowed, kinds: Sequence[str]) -> str:
    words = (
        f"{'' if kind == ADDRESS else kind + ' '}{in_a_list(pattern)} ({access})"
        for kind, pattern, access in one.granted
        if kind in kinds
    )
    return (", ".join(words) or "none") if kinds else ""


def _listed(words: frozenset[str] | None) -> str:
    return "" if words is None else ", ".join(sorted(words)) or "none"


def _written(time: datetime | None) -> str | None:
    return expiry.written(time.astimezone(UTC).replace(microsecond=0)) if time else None


def _as_json(one: Allowed) -> dict[str, object]:
    fields: dict[str, object] = {
        "group" if one.subject.is_group else "user": one.subject.name,
        "roles": one.roles,
        "addresses": {g.object: g.access for g in one.granted if g.kind == ADDRESS},
        "objects": [g._asdict() for g in one.granted if g.kind != ADDRESS],
        "through": one.through,
        "until": _written(one.until),
    }
    if one.sources:
        fields["places"] = [{"group": group, "source": source} for group, source in one.sources]
    if one.managed:
        fields["managed_by_scim"] = True
    if issued := one.credential:
        fields["key_id" if issued.kind == "key" else "app"] = issued.id
        for name, words in (("scopes", issued.scopes), ("address_allowlist", issued.addresses)):
            fields[name] = None if words is None else sorted(words)
    if profile := one.profile:
        fields["profile"] = {"display_name": profile.display_name, "email": profile.email}
    if one.start:
        fields |= {"from": _written(one.start), "to": _written(one.end)}
    return fields
