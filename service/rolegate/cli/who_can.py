"""`rolegate who-can`."""

from typing import Annotated

import typer

from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Database, Json, Policies
from rolegate.cli.shared.output import out, print_json, print_table, working
from rolegate.model import addresses
from rolegate.model.errors import Error
from rolegate.model.names import printable, quoted
from rolegate.model.spelling import require_known


def who_can(
    context: typer.Context,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    address: Annotated[
        str | None, typer.Argument(help="Only those who may on this address.", metavar="[ADDRESS]")
    ] = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """List the members who may call a tool in a workspace. Exits 1 if nobody may."""
    from rolegate.analysis import who_can as analysis
    from rolegate.cli.shared.sources import read_source, say_if_shipped

    canonical = None if address is None else addresses.address(address)
    if address is not None and canonical is None:
        raise Error(f"{quoted(address)} is not exactly one address")
    say_if_shipped(policies, database)
    policy = policy_of(read_source(context, policies, database))
    with working("Asking about each member"):
        entry = policy.catalog.tools[require_known("tool", tool, policy.catalog.tools)]
        require_known("workspace", workspace, policy.workspaces)
        able = analysis.who_can(policy, entry, workspace, canonical)
    anyone = not entry.requires and canonical is None
    if json:
        print_json({"public": not entry.requires, "members": [a._asdict() for a in able]})
    else:
        rows = [
            (user, ", ".join(roles), ", ".join(f"{p} ({a})" for p, a in granted.items()) or "none")
            for user, roles, granted in able
        ]
        width = 3 if entry.addresses or canonical else 2
        if rows:
            print_table(("USER", "ROLES", "ADDRESSES")[:width], (row[:width] for row in rows))
        if anyone:
            out.print(f"{printable(tool, 255)} is public, so non-members have it too.")
        elif not rows:
            out.print("Nobody.")
    raise typer.Exit(0 if able or anyone else 1)
