"""`rolegate check`."""

import typer

from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Database, Json, Policies
from rolegate.cli.shared.output import out, print_json
from rolegate.cli.shared.questions import (
    App,
    Arguments,
    Confirmed,
    Groups,
    Pairs,
    Scopes,
    call_arguments,
    caller_message,
    local_policy,
)
from rolegate.server.tokens import Level
from rolegate.v1 import policy_pb2 as pb


@connected(Level.FRONTEND)
def check(
    connection: Connection,
    context: typer.Context,
    user: str,
    workspace: str,
    tool: str,
    arg: Pairs = None,
    arguments: Arguments = None,
    confirmed: Confirmed = False,
    group: Groups = None,
    scope: Scopes = None,
    app: App = None,
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    request = pb.CheckInvokeRequest(
        caller=caller_message(user, scope, group, app),
        workspace=workspace,
        tool=tool,
        all_arguments=True,
        confirmed=confirmed,
    )
    request.arguments.update(call_arguments(arg, arguments))
    if policy := local_policy(connection, context, policies, database, app):
        from rolegate.app import answers, messages
        from rolegate.decision.decide import decide

        decision = decide(policy, messages.read_check(request))
        response = answers.check(decision, pb.CheckInvokeResponse())
    else:
        response = connection.call(connection.client.policy.CheckInvoke, request)
    if json:
        print_json(response)
    elif response.allowed:
        out.print("Allowed", style="green")
    else:
        out.print(response.refusal.message, style="red")
    raise typer.Exit(0 if response.allowed else 1)
