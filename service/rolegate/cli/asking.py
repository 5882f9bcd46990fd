"""`check`, `tools` and `whoami`, of a policy at rest or of a running service; and `status`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rolegate.cli.connection import Connection, connected
from rolegate.cli.options import Database, Json, Policies, flag, typed
from rolegate.cli.output import out, print_json, print_problems, print_table
from rolegate.core import names
from rolegate.core.callers import Caller
from rolegate.core.errors import Error, Problem
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2, common_pb2
from rolegate.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from rolegate.core.policy import Policy

Scopes = Annotated[
    list[str] | None,
    flag("--scope", "Narrow the role to this permission. May be repeated.", metavar="PERMISSION"),
]
App = Annotated[
    str | None, flag("--app", "Ask as this connected app (with --server).", metavar="APP")
]


def register(app: typer.Typer) -> None:
    for command in (check, tools, whoami, status):
        app.command()(command)


@connected(Level.FRONTEND)
def check(
    connection: Connection,
    context: typer.Context,
    user: str,
    workspace: str,
    tool: str,
    arg: Annotated[
        list[str] | None,
        flag("--arg", "An argument. Repeat a name for a list.", metavar="NAME=VALUE"),
    ] = None,
    scope: Scopes = None,
    app: App = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """Say whether a user may call a tool: by a policy folder, a database or --server."""
    request = pb.CheckInvokeRequest(
        caller=_caller(user, scope, app), workspace=workspace, tool=tool
    )
    request.arguments.update(call_arguments(arg or []))
    if policy := _at_rest(connection, context, policies, database, app):
        from rolegate.server import answers

        response = pb.CheckInvokeResponse()
        answers.check(policy, _plain(user, scope), request, response)
    else:
        response = connection.call(connection.client.policy.CheckInvoke, request)
    if json:
        print_json(response)
    elif response.allowed:
        out.print("Allowed", style="green")
    else:
        out.print(response.refusal.message, style="red")
    raise typer.Exit(0 if response.allowed else 1)


@connected(Level.FRONTEND)
def tools(
    connection: Connection,
    context: typer.Context,
    user: str,
    workspace: str,
    scope: Scopes = None,
    app: App = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """List the tools that a user sees in a workspace."""
    if policy := _at_rest(connection, context, policies, database, app):
        from rolegate.server import answers

        encoded = answers.list_tools(policy, _plain(user, scope), workspace)
        response = pb.ListAllowedToolsResponse.FromString(encoded)
    else:
        request = pb.ListAllowedToolsRequest(caller=_caller(user, scope, app), workspace=workspace)
        response = connection.call(connection.client.policy.ListAllowedTools, request)
    if json:
        print_json(response)
    else:
        for line in filter(None, [response.refusal.message, *(t.name for t in response.tools)]):
            out.print(line)
    raise typer.Exit(1 if response.HasField("refusal") else 0)


@connected(Level.FRONTEND)
def whoami(
    connection: Connection,
    context: typer.Context,
    user: str,
    workspace: str,
    scope: Scopes = None,
    app: App = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """Show what a user holds in a workspace, and why each hidden tool is hidden."""
    if policy := _at_rest(connection, context, policies, database, app):
        from rolegate.server import answers

        me = answers.who_am_i(policy, _plain(user, scope), workspace)
    else:
        request = pb.WhoAmIRequest(caller=_caller(user, scope, app), workspace=workspace)
        me = connection.call(connection.client.policy.WhoAmI, request)
    if json:
        print_json(me)
    elif me.HasField("refusal"):
        out.print(me.refusal.message, style="red")
    else:
        _print_identity(me)
    raise typer.Exit(1 if me.HasField("refusal") else 0)


@connected(Level.ADMIN)
def status(connection: Connection, json: Json = False) -> None:
    """Show what a running service serves. Exits 1 if its policy has errors, 2 in an outage."""
    found = connection.call(connection.client.admin.GetStatus, admin_pb2.GetStatusRequest())
    if json:
        print_json(found)
    else:
        state = f"serving, with {found.error_count:,} error(s)" if found.error_count else "serving"
        size = (
            f"{found.rule_count:,} rules, {found.workspace_count:,} workspaces, "
            f"{found.tool_count:,} tools"
        )
        _print_fields(
            State=f"UNAVAILABLE: {found.outage}" if found.outage else state,
            Version=found.version,
            Rules=f"{found.rules}: {found.source}",
            Policy=found.revision and f"revision {found.revision}: {size}",
        )
        print_problems(
            Problem(p.source, p.line, p.message, p.text, p.fix, p.warning) for p in found.problems
        )
    raise typer.Exit(2 if found.outage else 1 if found.error_count else 0)


def access_word(access: common_pb2.Access.ValueType) -> str:
    return common_pb2.Access.Name(access).removeprefix("ACCESS_").lower()


def _at_rest(
    connection: Connection,
    context: typer.Context,
    policies: Path | None,
    database: str | None,
    app: str | None,
) -> "Policy | None":
    """The policy to ask, or None to ask the service."""
    named = typed(context, "policies") or typed(context, "database")
    if named and typed(context, "server"):
        raise Error("give --server, or --policies or --database, not both")
    if connection.server and not named:
        return None
    if app is not None:
        raise Error("--app needs --server, since the service keeps the approvals")
    from rolegate.cli.sources import read_source, say_if_shipped
    from rolegate.cli.validating import policy_of

    say_if_shipped(policies, database)
    return policy_of(read_source(context, policies, database))


def _caller(user: str, scopes: list[str] | None, app: str | None) -> pb.Caller:
    narrowed = common_pb2.Scopes(permissions=scopes) if scopes else None
    return pb.Caller(user=names.user(user), scopes=narrowed, app=app)


def _plain(user: str, scopes: list[str] | None) -> Caller:
    return Caller(names.user(user), frozenset(scopes) if scopes else None)


def call_arguments(pairs: list[str]) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise Error(f"--arg takes NAME=VALUE, not {names.quoted(pair)}")
        values.setdefault(name, []).append(value)
    return {name: given[0] if len(given) == 1 else given for name, given in values.items()}


def _print_identity(me: pb.WhoAmIResponse) -> None:
    _print_fields(
        User=me.user,
        Workspace=me.workspace,
        Roles=", ".join(me.roles),
        Permissions=", ".join(permission.name for permission in me.permissions),
        Addresses=", ".join(f"{a.address} ({access_word(a.access)})" for a in me.addresses),
        Memberships=", ".join(f"{m.workspace} ({', '.join(m.roles)})" for m in me.memberships),
        Tools=", ".join(tool.name for tool in me.tools),
    )
    if me.hidden_tools:
        print()
        print_table(["HIDDEN", "WHY"], ([t.name, t.refusal.message] for t in me.hidden_tools))


def _print_fields(**fields: str) -> None:
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        out.print(Text.assemble((name.ljust(width), "bold"), value or "none"))
