"""`rolegate matrix`."""

from typing import Annotated

import typer

from rolegate.analysis import who_can as analysis
from rolegate.analysis.subjects import entries_of
from rolegate.cli.shared.options import Csv, Json, with_flag_groups
from rolegate.cli.shared.output import print_csv, print_json, print_table, warn, working
from rolegate.cli.shared.policies import Source
from rolegate.model.catalog import KINDS, Entry
from rolegate.model.names import ANY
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
        warn(f"Roles differ in {some_of(custom, 3)}: see `rolegate matrix WORKSPACE`.", "dim")


def _note(entry: Entry) -> str:
    return f"disabled: {entry.disabled}" if entry.disabled else "confirm" * entry.confirm
