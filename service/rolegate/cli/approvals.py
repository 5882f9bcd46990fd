"""`rolegate approvals`."""

import json
from typing import Annotated

import typer

from rolegate.cli.shared.admin import Reader, admin_command
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import access_word, moment, print_json, say
from rolegate.cli.shared.people import named
from rolegate.common.arguments import shown_arguments, visible
from rolegate.model.errors import Error
from rolegate.v1 import waiting_call_pb2 as pb

approvals = typer.Typer(no_args_is_help=True)


@admin_command(approvals, "list")
def list_calls(reader: Reader, workspace: str) -> None:
    """List the calls that wait for a second person, oldest first, with all their arguments.

    With --as, it lists only that user's own, and those that they may decide.
    """
    request = pb.ListWaitingCallsRequest(workspace=workspace)
    calls = reader.list_all(reader.client.admin.ListWaitingCalls, request, "calls").calls
    if reader.json:
        print_json(list(calls), ascii_only=True)
    else:
        print("\n\n".join(map(_described, calls)) or "No call waits for approval.")


@admin_command(approvals, "approve")
def approve(reader: Reader, id: str) -> None:
    """Let a waiting call run once. --as names the person who approves it."""
    _require_person(reader)
    done = reader.call(reader.client.admin.ApproveCall, pb.ApproveCallRequest(id=id))
    _report(reader, done.call, "Approved", "It runs once, when their agent repeats it.")


@admin_command(approvals, "deny")
def deny(
    reader: Reader,
    id: str,
    reason: Annotated[str, flag("--reason TEXT", "Why. The agent is told this.")] = "",
) -> None:
    """Refuse a waiting call. --as names the person who denies it."""
    _require_person(reader)
    done = reader.call(reader.client.admin.DenyCall, pb.DenyCallRequest(id=id, reason=reason))
    _report(reader, done.call, "Denied", "Their agent is told when it repeats the call.")


def _require_person(reader: Reader) -> None:
    if not reader.as_user:
        raise Error("only a person can decide a call; name them with --as USER")


def _report(reader: Reader, call: pb.WaitingCall, verdict: str, then: str) -> None:
    if reader.json:
        print_json(call, ascii_only=True)
    else:
        say(f"{verdict} the call of {call.tool} by {call.user}. {then}")


def _described(call: pb.WaitingCall) -> str:
    fields = {"ID": call.id, "Tool": call.tool, "Asked by": named(call.user, call.profile)}
    if call.key_id or call.app:
        name = json.dumps(call.credential_name, ensure_ascii=False)
        fields["Key" if call.key_id else "App"] = f"{call.key_id or call.app}, named {name}"
    if call.objects:
        used = (
            f"{one.kind} {json.dumps(one.object)} ({access_word(one.access)})"
            for one in call.objects
        )
        fields["Also uses"] = ", ".join(used)
    fields["Needs"] = ", ".join(call.approver_permissions)
    fields["Expires"] = moment(call.expire_time)
    lines = [f"{title:<11}{visible(value)}" for title, value in fields.items()]
    arguments = shown_arguments(call.arguments_json)
    lines.append("Arguments" if arguments else f"{'Arguments':<11}none")
    for name, value in arguments:
        lines += (f"  {line}" for line in f"{name}: {value}".split("\n"))
    return "\n".join(lines)
