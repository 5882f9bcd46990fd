"""`rolegate matrix`."""

from typing import Annotated

import typer

from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Csv, Database, Json, Policies, require_one_form
from rolegate.cli.shared.output import errors, print_csv, print_json, print_table, working
from rolegate.common.text import printable
from rolegate.model.catalog import KINDS, Entry
from rolegate.model.names import ANY
from rolegate.model.spelling import require_known
from rolegate.model.wording import some_of


def matrix(
    context: typer.Context,
    workspace: Annotated[
        str | None,
        typer.Argument(
            help="Include this workspace's own roles. Default: only the shared roles.",
            metavar="[WORKSPACE]",
        ),
    ] = None,
    as_csv: Csv = False,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    from rolegate.analysis import who_can as analysis
    from rolegate.analysis.subjects import entries_of
    from rolegate.cli.shared.sources import read_source

    require_one_form(as_csv, json)
    policy = policy_of(read_source(context, policies, database))
    with working("Asking about each role"):
        where = (
            ANY
            if workspace is None or workspace == ANY
            else require_known("workspace", workspace, policy.workspaces)
        )
        has = analysis.entries_by_role(policy, where)
    roles = sorted(has, key=lambda role: -len(has[role]))
    entries = dict(entries_of(policy.catalog))
    if json:
        report: dict[str, object] = {"workspace": where, "roles": roles}
        for kind in KINDS:
            own = (entry for entry in entries if entry.kind == kind)
            report[f"{kind}s"] = {e.name: [role for role in roles if e in has[role]] for e in own}
        report["confirm"] = [entry.name for entry in entries.values() if entry.confirm]
        report["disabled"] = [
            name._asdict() | {"reason": e.disabled} for name, e in entries.items() if e.disabled
        ]
        print_json(report)
    else:
        no, first, last = ("no", "tool", "note") if as_csv else ("-", "TOOL", "NOTE")
        rows = [[first, *roles, last]] + [
            [str(name), *("yes" if name in has[role] else no for role in roles), _note(entry)]
            for name, entry in entries.items()
        ]
        if not any(map(_note, entries.values())):
            rows = [row[:-1] for row in rows]
        if as_csv:
            print_csv(rows)
        else:
            print_table(rows[0], rows[1:])

    custom = sorted(name for name in policy.workspaces if policy.definitions(name))
    if where == ANY and custom and not json:
        note = f"Roles differ in {some_of(custom, 3)}: see `rolegate matrix WORKSPACE`."
        errors.print(printable(note, 2000), style="dim")


def _note(entry: Entry) -> str:
    return f"disabled: {entry.disabled}" if entry.disabled else "confirm" * entry.confirm
