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
from rolegate.cli.shared.questions import App, Groups, Scopes, caller_message, local_policy
from rolegate.server.tokens import Level
from rolegate.v1 import policy_pb2 as pb

_IF_ANY = ("Groups", "Ends", "Objects")  # many policies use none of them


@connected(Level.FRONTEND)
def whoami(
    connection: Connection,
    context: typer.Context,
    user: str,
    workspace: str,
    group: Groups = None,
    scope: Scopes = None,
    app: App = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    request = pb.WhoAmIRequest(caller=caller_message(user, scope, group, app), workspace=workspace)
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


def _ending(user: str, expiry: pb.Expiry) -> str:
    whose = "" if expiry.holder == user else f" of {expiry.holder}"
    return f"{expiry.held}{whose} at {expiry.expire_time.ToJsonString()}"


def _print_identity(me: pb.WhoAmIResponse) -> None:
    fields = {
        "User": [me.user],
        "Workspace": [me.workspace],
        "Roles": me.roles,
        "Groups": me.groups,
        "Ends": [_ending(me.user, expiry) for expiry in me.expiries],
        "Permissions": [permission.name for permission in me.permissions],
        "Addresses": [f"{a.address} ({access_word(a.access)})" for a in me.addresses],
        "Objects": [f"{o.kind} {o.object} ({access_word(o.access)})" for o in me.objects],
        "Memberships": [f"{m.workspace} ({', '.join(m.roles)})" for m in me.memberships],
        "Tools": [tool.name + " (confirm)" * tool.confirm for tool in me.tools],
    }
    print_fields(**{k: ", ".join(v) for k, v in fields.items() if v or k not in _IF_ANY})
    if me.hidden_tools:
        print()
        print_table(["HIDDEN", "WHY"], ([t.name, t.refusal.message] for t in me.hidden_tools))
