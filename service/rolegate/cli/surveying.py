"""`rolegate who-can` and `rolegate matrix`."""

import csv
import io
import re
import sys
from collections.abc import Collection, Sequence
from typing import Annotated

import typer

from rolegate.cli.options import Database, Json, Policies, flag
from rolegate.cli.output import errors, out, print_json, print_table, working
from rolegate.cli.validating import policy_of
from rolegate.core import addresses
from rolegate.core.catalog_file import KINDS
from rolegate.core.errors import Error
from rolegate.core.names import ANY, printable, quoted
from rolegate.core.spelling import Speller
from rolegate.core.wording import some_of

# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
).match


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
    from rolegate.cli.sources import read_source, say_if_shipped
    from rolegate.core import reach

    canonical = None if address is None else addresses.address(address)
    if address is not None and canonical is None:
        raise Error(f"{quoted(address)} is not exactly one address")
    say_if_shipped(policies, database)
    policy = policy_of(read_source(context, policies, database))
    with working("Asking about each member"):
        entry = policy.catalog.tools[_known("tool", tool, policy.catalog.tools)]
        _known("workspace", workspace, policy.workspaces)
        able = reach.who_can(policy, entry, workspace, canonical)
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


def matrix(
    context: typer.Context,
    workspace: Annotated[
        str | None,
        typer.Argument(
            help="Default: the roles as all workspaces have them.", metavar="[WORKSPACE]"
        ),
    ] = None,
    as_csv: Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")] = False,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """Show which role has which tool."""
    from rolegate.cli.sources import read_source, say_if_shipped
    from rolegate.core import reach

    if as_csv and json:
        raise Error("give --csv or --json, not both")
    say_if_shipped(policies, database)
    policy = policy_of(read_source(context, policies, database))
    with working("Asking about each role"):
        where = (
            ANY
            if workspace is None or workspace == ANY
            else _known("workspace", workspace, policy.workspaces)
        )
        has = reach.role_reach(policy, where)
    roles = sorted(has, key=lambda role: -len(has[role]))
    entries = reach.entries(policy.catalog.section(kind).values() for kind in KINDS)
    if json:
        report: dict[str, object] = {"workspace": where, "roles": roles}
        for kind in KINDS:
            own = (entry for entry in entries if entry.kind == kind)
            report[f"{kind}s"] = {e.name: [role for role in roles if e in has[role]] for e in own}
        print_json(report)
    elif as_csv:
        rows = (
            [_as_text(str(e)), *("yes" if e in has[r] else "no" for r in roles)] for e in entries
        )
        _print_csv([["tool", *map(_as_text, roles)], *rows])
    else:
        rows = ([str(e), *("yes" if e in has[r] else "-" for r in roles)] for e in entries)
        print_table(["TOOL", *roles], rows)

    custom = sorted(
        n for n, place in policy.workspaces.items() if place.book.grants or place.book.links
    )
    if where == ANY and custom and not json:
        note = f"Roles differ in {some_of(custom, 3)}: see `rolegate matrix WORKSPACE`."
        errors.print(printable(note, 2000), style="dim")


def _known(what: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        match = Speller().did_you_mean(name, known)
        raise Error(f"the policy has no {what} {quoted(name)}" + (f"; {match}" if match else ""))
    return name


def _as_text(name: str) -> str:
    # Where a spreadsheet splits at ";", each part of a name starts a cell.
    parts = printable(name, 2100).split(";")
    return ";".join(f"'{part}" if _NOT_TEXT(part) else part for part in parts)


def _print_csv(rows: Sequence[Sequence[str]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows(rows)
    text = table.getvalue()
    # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
    sys.stdout.buffer.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))
    sys.stdout.flush()
