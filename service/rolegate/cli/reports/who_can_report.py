"""Prints the answer of `who-can`. `doubts` maps a code to each reason why it may be wrong."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rolegate.cli.shared.output import errors, out, print_csv, print_json, print_table
from rolegate.common.text import printable
from rolegate.model import expiry
from rolegate.model.names import GROUP_PREFIX
from rolegate.model.objects import ADDRESS

if TYPE_CHECKING:
    from rolegate.analysis.who_can import Allowed, Answer

_CSV = (
    "user", "key or app", "roles", "through", "from", "to", "until", "addresses", "objects",
    "scopes", "allowlist", "note",
)  # fmt: skip


def print_as_text(answer: "Answer", doubts: Mapping[str, str], tool: str, past: bool) -> None:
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
    if answer.confirm and (answer.holders or answer.anyone):
        out.print(f"The person {'had to' if past else 'must'} confirm each call.")


def print_as_json(answer: "Answer", doubts: Mapping[str, str]) -> None:
    able, partly, credentials = _sorted_out(answer.holders)
    print_json(
        {
            "public": answer.public,
            "members": [_as_json(one) for one in able if not one.subject.is_group],
            "groups": [_as_json(one) for one in able if one.subject.is_group],
            "conditional": [*map(_as_json, partly)],
            "credentials": [*map(_as_json, credentials)],
            "confirm": answer.confirm,
            "disabled": answer.disabled or None,
            "uncertainties": [{"code": code, "message": words} for code, words in doubts.items()],
        }
    )


def print_as_csv(answer: "Answer", doubts: Mapping[str, str]) -> None:
    """Notes about the whole answer get rows too, since the file may be read on its own."""
    notes = [f"uncertain: {words}" for words in doubts.values()]
    notes += ["the tool is public, so non-members have it too"] * answer.anyone
    notes += [f"the tool is disabled: {answer.disabled}"] * bool(answer.disabled)
    rows = [{"note": note} for note in notes]
    for one in answer.holders:
        note = "only together with another role or group" * one.conditional
        rows.append(_cells(one, answer.kinds) | {"note": note})
    print_csv([_CSV, *([row.get(column, "") for column in _CSV] for row in rows)])
    for words in doubts.values():
        errors.print(f"Uncertain: {printable(words, 2000)}.", style="bold yellow")


def _sorted_out(holders: Iterable["Allowed"]) -> list[list["Allowed"]]:
    """Splits holders into those with full access, those with a part of it, and keys and apps."""
    lists: list[list[Allowed]] = [[], [], []]
    for one in holders:
        lists[2 if one.credential else one.conditional].append(one)
    return lists


def _print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    """Prints a table, without the columns that are empty in every row."""
    columns = [column for column in _CSV if any(row.get(column) for row in rows)]
    header = [column.upper() for column in columns]
    print_table(header, ([row[column] or "-" for column in columns] for row in rows))


def _cells(one: "Allowed", kinds: Sequence[str]) -> dict[str, str]:
    issued = one.credential
    return {
        "user": str(one.subject),
        "key or app": f"{issued.kind} {issued.id}" if issued else "",
        "roles": ", ".join(one.roles) or "none",
        "through": ", ".join(GROUP_PREFIX + group for group in one.through),
        "from": _written(one.start) or "",
        "to": _written(one.end) or "",
        "until": _written(one.until) or "",
        "addresses": _grants(one, [kind for kind in kinds if kind == ADDRESS]),
        "objects": _grants(one, [kind for kind in kinds if kind != ADDRESS]),
        "scopes": _listed(issued.scopes) if issued else "",
        "allowlist": _listed(issued.addresses) if issued else "",
    }


def _grants(one: "Allowed", kinds: Sequence[str]) -> str:
    words = (
        f"{'' if kind == ADDRESS else kind + ' '}{pattern} ({access})"
        for kind, pattern, access in one.granted
        if kind in kinds
    )
    return (", ".join(words) or "none") if kinds else ""


def _listed(words: frozenset[str] | None) -> str:
    return "" if words is None else ", ".join(sorted(words)) or "none"


def _written(time: datetime | None) -> str | None:
    return expiry.written(time.astimezone(UTC).replace(microsecond=0)) if time else None


def _as_json(one: "Allowed") -> dict[str, object]:
    fields: dict[str, object] = {
        "group" if one.subject.is_group else "user": one.subject.name,
        "roles": one.roles,
        "addresses": {g.object: g.access for g in one.granted if g.kind == ADDRESS},
        "objects": [g._asdict() for g in one.granted if g.kind != ADDRESS],
        "through": one.through,
        "until": _written(one.until),
    }
    if issued := one.credential:
        fields["key_id" if issued.kind == "key" else "app"] = issued.id
        for name, words in (("scopes", issued.scopes), ("address_allowlist", issued.addresses)):
            fields[name] = None if words is None else sorted(words)
    if one.start:
        fields |= {"from": _written(one.start), "to": _written(one.end)}
    return fields
