"""`rolegate who-can`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Database, Json, Policies, flag
from rolegate.cli.shared.output import out, print_json, print_table, working
from rolegate.model import expiry
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Error
from rolegate.model.names import GROUP_PREFIX, printable, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.spelling import require_known

if TYPE_CHECKING:
    from rolegate.analysis.who_can import Allowed


def who_can(
    context: typer.Context,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    address: Annotated[
        str | None,
        typer.Argument(help="Only those who may on this address or object.", metavar="[VALUE]"),
    ] = None,
    object_kind: Annotated[
        str | None,
        flag("--object-kind", "The kind of VALUE, if the tool binds several.", metavar="KIND"),
    ] = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """List the people and groups who may call a tool in a workspace. Exits 1 if nobody may."""
    from rolegate.analysis import who_can as analysis
    from rolegate.cli.shared.sources import read_source, say_if_shipped

    if object_kind and address is None:
        raise Error("--object-kind needs a VALUE after the workspace")
    say_if_shipped(policies, database)
    policy = policy_of(read_source(context, policies, database))
    with working("Asking about each member"):
        entry = policy.catalog.tools[require_known("tool", tool, policy.catalog.tools)]
        require_known("workspace", workspace, policy.workspaces)
        kinds, target = list(analysis.accesses_of(entry)), None
        if address is not None:
            kinds = [object_kind or _only_kind(kinds)]
            target = analysis.Target(kinds[0], _canonical(policy.catalog, kinds[0], address))
        found = analysis.who_can(policy, entry, workspace, target)
    able, partly = ([one for one in found if one.conditional == c] for c in (False, True))
    anyone = not (entry.requires or entry.disabled or target)
    if json:
        print_json(
            {
                "public": not entry.requires,
                "members": [_as_json(one) for one in able if not one.subject.is_group],
                "groups": [_as_json(one) for one in able if one.subject.is_group],
                "conditional": [*map(_as_json, partly)],
                "confirm": entry.confirm,
                "disabled": entry.disabled or None,
            }
        )
    else:
        name = printable(tool, 255)
        _print_rows(able, kinds)
        if partly:
            out.print("\n" * bool(able) + "Only together with another role or group:")
            _print_rows(partly, kinds)
        if anyone:
            out.print(f"{name} is public, so non-members have it too.")
        elif entry.disabled:
            out.print(f"Nobody, since {name} is disabled: {printable(entry.disabled, 255)}")
        elif not found:
            out.print("Nobody.")
        if entry.confirm and (found or anyone):
            out.print("The person must confirm each call.")
    raise typer.Exit(0 if found or anyone else 1)


def _only_kind(bound: Sequence[str]) -> str:
    if not bound or ADDRESS in bound:
        return ADDRESS
    if len(bound) > 1:
        raise Error(f"the tool binds {' and '.join(map(quoted, bound))}, so give --object-kind")
    return bound[0]


def _canonical(catalog: Catalog, kind: str, value: str) -> str:
    type_ = catalog.type_of(require_known("kind", kind, [ADDRESS, *catalog.objects]))
    if (canonical := type_.canonical(value)) is None:
        hint = "; --object-kind names another kind" if catalog.objects else ""
        raise Error(f"{quoted(value)} is not {type_.described}{hint}")
    return canonical


def _print_rows(found: Sequence["Allowed"], kinds: Sequence[str]) -> None:
    """A column that no row has a use for is left out."""
    rows = [
        {
            "USER": str(one.subject),
            "ROLES": ", ".join(one.roles) or "none",
            "THROUGH": ", ".join(GROUP_PREFIX + group for group in one.through),
            "UNTIL": expiry.written(one.until) if one.until else "",
            "ADDRESSES": _grants(one, [kind for kind in kinds if kind == ADDRESS]),
            "OBJECTS": _grants(one, [kind for kind in kinds if kind != ADDRESS]),
        }
        for one in found
    ]
    if rows:
        header = [column for column in rows[0] if any(row[column] for row in rows)]
        print_table(header, ([row[column] or "-" for column in header] for row in rows))


def _grants(one: "Allowed", kinds: Sequence[str]) -> str:
    words = (
        f"{'' if kind == ADDRESS else kind + ' '}{pattern} ({access})"
        for kind, pattern, access in one.granted
        if kind in kinds
    )
    return (", ".join(words) or "none") if kinds else ""


def _as_json(one: "Allowed") -> dict[str, object]:
    return {
        "group" if one.subject.is_group else "user": one.subject.name,
        "roles": one.roles,
        "addresses": {g.object: g.access for g in one.granted if g.kind == ADDRESS},
        "objects": [g._asdict() for g in one.granted if g.kind != ADDRESS],
        "through": one.through,
        "until": one.until and expiry.written(one.until),
    }
