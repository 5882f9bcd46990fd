"""`rolegate matrix`."""

from collections.abc import Mapping
from typing import Annotated

import typer

from rolegate.analysis import who_can as analysis
from rolegate.analysis.conditions import approval_words, conditions_json, limit_words
from rolegate.analysis.subjects import entries_of, protections_of, role_grants
from rolegate.cli.shared.options import Csv, Json, with_flag_groups
from rolegate.cli.shared.output import print_csv, print_json, print_table, warn, working
from rolegate.cli.shared.policies import Source
from rolegate.model.catalog import KINDS, Entry
from rolegate.model.names import ANY
from rolegate.model.request import ObjectAccess
from rolegate.model.spelling import require_known
from rolegate.model.wording import some_of


@with_flag_groups
def matrix(
    *,
    workspace: Annotated[
        str | None,
        typer.Argument(
            help="Include this workspace's own roles. Default: only the shared roles.",
            metavar="[WORKSPACE]",
        ),
    ] = None,
    as_csv: Csv = False,
    source: Source,
    json: Json = False,
) -> None:
    policy = source.policy()
    with working("Asking about each role"):
        where = (
            ANY
            if workspace is None or workspace == ANY
            else require_known("workspace", workspace, policy.workspaces)
        )
        has = analysis.entries_by_role(policy, where)
    roles = sorted(has, key=lambda role: -len(has[role]))
    entries = dict(entries_of(policy.catalog))
    role_set = policy.workspace(where).definitions.role_set
    objects = {role: role_grants(role_set((role,))) for role in roles}
    protected = [*protections_of(policy.catalog)]
    if json:
        report: dict[str, object] = {"workspace": where, "roles": roles}
        for kind in KINDS:
            own = (entry for entry in entries if entry.kind == kind)
            report[f"{kind}s"] = {e.name: [role for role in roles if e in has[role]] for e in own}
        report["confirm"] = [entry.name for entry in entries.values() if entry.confirm]
        report["disabled"] = [
            name._asdict() | {"reason": e.disabled} for name, e in entries.items() if e.disabled
        ]
        conditions = {e.name: conditions_json(e.rates, e.approval) for e in entries.values()}
        more = {
            "conditions": {name: some for name, some in conditions.items() if some},
            "objects": {r: [one._asdict() for one in some] for r, some in objects.items() if some},
            "protected": [{"kind": kind, "pattern": pattern} for kind, pattern in protected],
        }
        print_json(report | {key: value for key, value in more.items() if value})
    else:
        no, first, last = ("no", "tool", "note") if as_csv else ("-", "TOOL", "NOTE")
        rows = [[first, *roles, last]] + [
            [str(name), *("yes" if name in has[role] else no for role in roles), _note(entry)]
            for name, entry in entries.items()
        ]
        rows += _object_rows(objects, no)
        notes = (f"{kind} {pattern}" for kind, pattern in protected)
        rows += ([what, *[""] * len(roles), "protected"] for what in notes)
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        if as_csv:
            print_csv(rows)
        else:
            print_table(rows[0], rows[1:])

    custom = sorted(name for name in policy.workspaces if policy.definitions(name))
    if where == ANY and custom and not json:
        warn(f"Roles differ in {some_of(custom, 3)}: see `rolegate matrix WORKSPACE`.", "dim")


def _object_rows(objects: Mapping[str, list[ObjectAccess]], no: str) -> list[list[str]]:
    """Returns a row for each pattern that is granted to some role, with each role's access."""
    columns = [{one[:2]: one.access for one in some} for some in objects.values()]
    return [
        [" ".join(key), *(column.get(key, no) for column in columns), ""]
        for key in sorted(set().union(*columns))
    ]


def _note(entry: Entry) -> str:
    if entry.disabled:
        return f"disabled: {entry.disabled}"
    approval = approval_words(entry.approval) if entry.approval else ""
    return "; ".join(filter(None, ("confirm" * entry.confirm, limit_words(entry.rates), approval)))
