"""`rolegate tools`."""

import typer

from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Database, Json, Policies
from rolegate.cli.shared.output import out, print_json
from rolegate.cli.shared.questions import App, Groups, Scopes, caller_message, local_policy
from rolegate.server.tokens import Level
from rolegate.v1 import policy_pb2 as pb


@connected(Level.FRONTEND)
def tools(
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
    request = pb.ListAllowedToolsRequest(
        caller=caller_message(user, scope, group, app), workspace=workspace
    )
    if policy := local_policy(connection, context, policies, database, app):
        from rolegate.app import answers, messages

        encoded = answers.list_tools(policy, messages.read_caller(request.caller), workspace)
        response = pb.ListAllowedToolsResponse.FromString(encoded)
    else:
        response = connection.call(connection.client.policy.ListAllowedTools, request)
    if json:
        print_json(response)
    else:
        for line in filter(None, [response.refusal.message, *(t.name for t in response.tools)]):
            out.print(line)
    raise typer.Exit(1 if response.HasField("refusal") else 0)
