"""Warns about scopes that give a new key, app or token no access. It is created all the same."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.output import errors
from rolegate.client import RolegateError
from rolegate.model.errors import Error
from rolegate.model.names import quoted
from rolegate.model.spelling import Speller, with_hint
from rolegate.model.wording import some_of
from rolegate.v1 import account_pb2, policy_pb2


def warn_of_scopes(
    connection: Connection,
    scopes: Sequence[str] | None,
    user: str,
    *,
    workspaces: Sequence[str] = (),
    app: str = "",
) -> None:
    """Pass the `workspaces` of a key or an app. For an app's token, pass the `app` instead."""
    # The credential exists by now, so a failure here must not look like a failure to make it.
    with suppress(Error, RolegateError):
        for words in _warnings(connection, scopes, user, workspaces, app) if scopes else ():
            errors.print(f"warning: {words}", style="yellow")


def _warnings(
    connection: Connection, scopes: Sequence[str], user: str, workspaces: Sequence[str], app: str
) -> Iterator[str]:
    policy, speller = connection.client.policy, Speller()
    listed = connection.call(policy.ListPermissions, policy_pb2.ListPermissionsRequest())
    known = {permission.name for permission in listed.permissions}
    renamed = {old: p.name for p in listed.permissions for old in p.former_names}
    real = {}
    for scope in dict.fromkeys(scopes):
        if scope in renamed:
            yield f"the scope {quoted(scope)} is now called {quoted(renamed[scope])}"
        if (name := renamed.get(scope, scope)) in known:
            real[name] = f"the scope {quoted(name)} gives nothing"
        else:
            hint = speller.did_you_mean(scope, known)
            yield with_hint(f"the scope {quoted(scope)} is no permission, and gives nothing", hint)

    approved: Collection[str] = known
    if real and app and (approval := _approval(connection, user, app)):
        workspaces = approval.workspaces
        approved = approval.scopes.permissions if approval.HasField("scopes") else known
    lacking = set(real)
    for workspace in workspaces:
        if lacking:
            caller = policy_pb2.Caller(user=user)
            ask = policy_pb2.WhoAmIRequest(
                caller=caller, workspace=workspace, omit_memberships=True
            )
            lacking -= {p.name for p in connection.call(policy.WhoAmI, ask).permissions}
    for name, words in real.items():
        if name not in approved:
            yield f"{words}, since the app is not approved for it"
        elif name in lacking and workspaces:
            where = some_of([*map(quoted, workspaces)], 3)
            yield f"{words} for now, since {quoted(user)} has no role with it in {where}"


def _approval(connection: Connection, user: str, app: str) -> account_pb2.ConnectedApp | None:
    request = account_pb2.ListConnectedAppsRequest(user=user)
    listed = connection.list_all(connection.client.accounts.ListConnectedApps, request, "apps")
    return next((found for found in listed.apps if found.app == app), None)
