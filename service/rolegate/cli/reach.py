"""`rolegate people show`."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from rolegate.analysis.conditions import with_conditions
from rolegate.cli.shared.admin import Reader
from rolegate.cli.shared.output import access_word, moment, out, print_json, print_table, say
from rolegate.cli.shared.people import group_source, named, suspender
from rolegate.common.text import printable
from rolegate.model.errors import Error
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX
from rolegate.model.people import SUSPENDER_NAMES
from rolegate.model.wording import some_of
from rolegate.v1 import policy_pb2
from rolegate.v1 import reach_pb2 as pb
from rolegate.v1.analysis_pb2 import GroupPlace
from rolegate.v1.workspace_pb2 import Credential

_KINDS = {policy_pb2.KIND_PROMPT: "prompt ", policy_pb2.KIND_RESOURCE: "resource "}


def show(
    reader: Reader,
    user: str,
    workspace: Annotated[
        str, typer.Argument(help="The workspace. If none is named, all of theirs.")
    ] = "",
) -> None:
    """Show what a person can reach, and through which role, group or grant."""
    if reader.as_user and not workspace:
        raise Error("--as needs a WORKSPACE")

    def ask(where: str) -> pb.GetReachResponse:
        request = pb.GetReachRequest(workspace=where, user=user)
        return reader.list_all(reader.client.admin.GetReach, request, "grants")

    first = ask(workspace)
    answers = [first] if workspace else [*map(ask, first.workspaces)]
    if reader.json:
        print_json({"user": user, "suspensions": [*first.suspensions], "workspaces": answers})
        return
    for number, reach in enumerate(answers):
        print(end="\n" if number else "")
        _print(reach)
    if not answers:
        _print_suspensions(first)
        say(f"No rule or directory group names {user} in any workspace.")
    if first.has_groups:
        out.print("\nGroups that only a front end asserts are not known here, and may give more.")


def _print(reach: pb.GetReachResponse) -> None:
    out.print(
        printable(f"{named(reach.user, reach.profile)} in {reach.workspace}", 2000),
        style="bold underline",
    )
    _print_suspensions(reach)
    if reach.suspensions:
        say("Every call is refused. Anything below counts only once they are resumed.")
    elif not reach.roles:
        say("They have no role, so they are not a member, and no grant counts.")

    roles = [[one.name, _whose(one.group), _until(one)] for one in reach.roles]
    groups = [[one.group, group_source(one.source), _until(one)] for one in reach.groups]
    permissions = [[one.name, _through(one.through)] for one in reach.permissions]
    entries = [
        [
            _KINDS.get(e.kind, "")
            + with_conditions(e.name, e.confirm, e.limits, e.HasField("approval")),
            _through(e.through),
        ]
        for e in reach.entries
    ]
    grants = [*map(_grant_row, reach.grants)]
    keys = [[_named(one), "; ".join(_limits(one)) or "nothing"] for one in reach.credentials]
    for header, rows in (
        (["ROLE", "FROM", "UNTIL"], roles),
        (["GROUP", "SOURCE", "UNTIL"], groups),
        (["PERMISSION", "THROUGH"], permissions),
        (["TOOL", "THROUGH"], entries),
        (["KIND", "OBJECT", "ACCESS", "FROM"], grants),
        (["KEY OR APP", "NARROWED BY"], keys),
    ):
        if rows:
            print()
            print_table(header, rows)
    if reach.more_credentials:
        say("They have more keys and apps, which `rolegate credentials list` shows.")
    if reach.credentials_omitted:
        say('Keys and apps are left out, since they need the admin task "credentials".')


def _print_suspensions(reach: pb.GetReachResponse) -> None:
    for one in reach.suspensions:
        what = "Suspended" if one.user else "The whole workspace is suspended"
        where = " everywhere" if one.workspace == ANY else ""
        by = SUSPENDER_NAMES[suspender(one.source)]
        words = f"{what}{where} by {by} since {moment(one.create_time)}"
        out.print(printable(words + (f": {one.reason}" if one.reason else "."), 2000), style="red")


def _grant_row(grant: pb.HeldGrant) -> list[str]:
    what = grant.expanded or grant.object
    what += f" (apart from {some_of(grant.excepted, 3)})" if grant.excepted else ""
    whose = ROLE_PREFIX + grant.role if grant.role else _whose(grant.group)
    return [grant.kind, what, access_word(grant.access), whose]


def _whose(group: str) -> str:
    return GROUP_PREFIX + group if group else "their own"


def _until(held: pb.HeldRole | GroupPlace) -> str:
    return moment(held.expire_time) if held.HasField("expire_time") else "-"


def _through(roles: Iterable[pb.HeldRole]) -> str:
    words = (f"{one.name} ({_whose(one.group)})" if one.group else one.name for one in roles)
    return ", ".join(words) or "public"


def _named(one: Credential) -> str:
    label = f" ({one.name})" if one.name else ""
    return (f"key {one.key_id}" if one.key_id else f"app {one.app}") + label


def _limits(one: Credential) -> Iterator[str]:
    if one.hold.id:
        yield "on hold"
    if one.HasField("scopes"):
        yield f"scopes {', '.join(one.scopes.permissions) or '(none)'}"
    if one.HasField("address_allowlist"):
        yield f"addresses {', '.join(one.address_allowlist.addresses) or '(none)'}"
    if one.HasField("expire_time"):
        yield f"until {moment(one.expire_time)}"
