"""`rolegate status`."""

import typer

from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import Json
from rolegate.cli.shared.output import print_fields, print_json, print_problems
from rolegate.common.text import printable
from rolegate.model.problems import Problem
from rolegate.server.tokens import Level
from rolegate.v1 import admin_pb2, policy_pb2


@connected(Level.ADMIN)
def status(connection: Connection, json: Json = False) -> None:
    """Exits 1 if the policy has errors or changes are blocked, and 2 if the service cannot answer
    checks.
    """
    found = connection.call(connection.client.admin.GetStatus, admin_pb2.GetStatusRequest())
    if json:
        print_json(found)
    else:
        state = f"serving, with {found.error_count:,} error(s)" if found.error_count else "serving"
        if found.blocked:
            state += f", but {found.blocked}"
        size = (
            f"{found.rule_count:,} rules, {found.workspace_count:,} workspaces, "
            f"{found.tool_count:,} tools"
        )
        print_fields(
            State=f"UNAVAILABLE: {found.outage}" if found.outage else state,
            Version=found.version,
            Rules=f"{found.rules}: {found.source}",
            Policy=found.revision and f"revision {found.revision}: {size}",
            **({"Disabled": "; ".join(map(_off, found.disabled))} if found.disabled else {}),
        )
        print_problems(
            Problem(p.source, p.line, p.message, p.text, p.fix, p.warning) for p in found.problems
        )
    raise typer.Exit(2 if found.outage else 1 if found.error_count or found.blocked else 0)


def _off(entry: admin_pb2.DisabledTool) -> str:
    kind = policy_pb2.Kind.Name(entry.kind).removeprefix("KIND_").lower()
    return printable(f"{kind} {entry.name}: {entry.reason}", 3000)
