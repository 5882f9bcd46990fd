"""`rolegate whoami`."""

import typer

from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Database, Json, Policies
from rolegate.cli.shared.output import (
    access_word,
    out,
    print_fields,
    print_json,
    print_table,
)
from rolegate.cli.shared.questions import App, Scopes, caller_message, local_policy
from rolegate.server.tokens import Level
from rolegate.v1 import policy_pb2 as pb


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
    request = pb.WhoAmIRequest(caller=caller_message(user, scope, app), workspace=workspace)
    if policy := local_policy(connection, context, policies, database, app):
        from rolegate.app import answers, messages

        me = answers.who_am_i(policy, messages.read_caller(request.caller), workspace)
    else:
        me = connection.call(connection.client.policy.WhoAmI, request)
    if json:
        print_json(me)
    elif me.HasField("refusal"):
        out.print(me.refusal.message, style="red")
    else:
        _print_identity(me)
    raise typer.Exit(1 if me.HasField("refusal") else 0)


def _print_identity(me: pb.WhoAmIResponse) -> None:
    print_fields(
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
