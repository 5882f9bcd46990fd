"""`rolegate check`, `tools` and `whoami`. Each asks a policy folder, a database or a service."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.analysis.conditions import with_conditions
from rolegate.cli.shared.call_flags import CallerFlags, CallFlags
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import (
    DatabaseToAsk,
    Json,
    PoliciesToAsk,
    flag,
    refuse_typed,
    typed,
)
from rolegate.cli.shared.output import access_word, out, print_fields, print_json, print_table
from rolegate.model.errors import Error
from rolegate.server.tokens import Level
from rolegate.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from rolegate.decision.policy import Policy


@dataclass
class _Question(Connection):
    """A connection, with the flags that describe the caller or name a policy to ask instead."""

    context: typer.Context
    who: CallerFlags
    app: Annotated[
        str | None, flag("--app APP", "Ask as this connected app of the user's. Needs --server.")
    ] = None
    policies: PoliciesToAsk = None
    database: DatabaseToAsk = None

    def caller(self, user: str) -> pb.Caller:
        return self.who.message(user, self.app)

    def local_policy(self) -> "Policy | None":
        """Returns the policy that the flags name, or None if they name a service."""
        named = typed(self.context, "policies") or typed(self.context, "database")
        if named and typed(self.context, "server"):
            raise Error("give --server, or --policies or --database, not both")
        if (self.server or self.gateway) and not named:
            return None
        if self.app is not None:
            raise Error("--app needs --server, since the service keeps the approvals")
        refuse_typed(self.context, vars(self.tls), "--server")
        from rolegate.cli.shared.policies import AccessSource

        return AccessSource(self.context, self.policies, self.database).policy()


@connected(Level.FRONTEND)
def check(
    question: _Question, user: str, workspace: str, tool: str, call: CallFlags, json: Json = False
) -> None:
    """Use --policies or --database to decide by those rules, or ask --server or --gateway.

    It never counts towards a tool's limit, asks for an approval or uses one up.
    """
    request = pb.CheckInvokeRequest(
        caller=question.caller(user),
        workspace=workspace,
        tool=tool,
        all_arguments=True,
        confirmed=call.confirmed,
        kind=pb.Kind.Value(f"KIND_{call.kind.upper()}"),
        recheck=call.approved,
        probe=call.approved,
        preliminary=True,
        drops_empty=True,  # as the guard and the proxy do
    )
    request.arguments.update(call.arguments())
    if policy := question.local_policy():
        from rolegate.app import answers, messages
        from rolegate.decision.decide import decide

        decision = decide(policy, messages.read_check(request))
        response = answers.check(decision, pb.CheckInvokeResponse())
    else:
        response = question.call(question.client.policy.CheckInvoke, request)
    if json:
        print_json(response)
    elif response.allowed:
        out.print("Allowed", style="green")
    else:
        out.print(response.refusal.message, style="red")
    raise typer.Exit(0 if response.allowed else 1)


@connected(Level.FRONTEND)
def tools(question: _Question, user: str, workspace: str, json: Json = False) -> None:
    request = pb.ListAllowedToolsRequest(caller=question.caller(user), workspace=workspace)
    if policy := question.local_policy():
        from rolegate.app import answers, messages

        encoded = answers.list_tools(policy, messages.read_caller(request.caller), workspace)
        response = pb.ListAllowedToolsResponse.FromString(encoded)
    else:
        response = question.call(question.client.policy.ListAllowedTools, request)
    if json:
        print_json(response)
    else:
        for line in filter(None, [response.refusal.message, *(t.name for t in response.tools)]):
            out.print(line)
    raise typer.Exit(1 if response.HasField("refusal") else 0)


@connected(Level.FRONTEND)
def whoami(question: _Question, user: str, workspace: str, json: Json = False) -> None:
    """It also says why each of the other tools is hidden from them."""
    request = pb.WhoAmIRequest(caller=question.caller(user), workspace=workspace)
    if policy := question.local_policy():
        from rolegate.app import answers, messages

        me = answers.who_am_i(policy, messages.read_caller(request.caller), workspace)
    else:
        me = question.call(question.client.policy.WhoAmI, request)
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
        "Memberships": [
            f"{m.workspace} ({', '.join(m.roles) or 'suspended'})" for m in me.memberships
        ],
        "Tools": [with_conditions(t.name, t.confirm, t.limits, t.approval) for t in me.tools],
    }
    optional = ("Groups", "Ends", "Objects")  # left out when empty, as most policies have none
    print_fields(**{k: ", ".join(v) for k, v in fields.items() if v or k not in optional})
    if me.hidden_tools:
        print()
        print_table(["HIDDEN", "WHY"], ([t.name, t.refusal.message] for t in me.hidden_tools))
