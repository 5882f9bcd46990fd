"""Builds callers and requests from plain values, for any transport. Raises Malformed."""

import re
from collections.abc import Collection, Mapping, Sequence

from rolegate.model import limits, names
from rolegate.model.addresses import Access
from rolegate.model.callers import Caller, Claim
from rolegate.model.catalog import Kind
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess, Request
from rolegate.store.credentials.secret import KEY_PREFIX, digest

_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


def caller_of(
    user: str,
    scopes: Collection[str] | None,
    app: str | None,
    token: str,
    resource: str,
    groups: Collection[str] = (),
) -> Caller:
    if len(groups) > limits.GROUPS:
        raise Malformed(f"groups are over the limit of {limits.GROUPS:,}")
    narrowed = None if scopes is None else scopes_of(scopes)
    if token:
        if user or app is not None:
            raise Malformed("a caller with a token has no user or app; the token says both")
        if token.startswith(KEY_PREFIX):
            return Caller.claiming(Claim(narrowed, key_hash=digest(token)))
        return Caller.claiming(Claim(narrowed, token_hash=digest(token), resource=resource))
    if not user:
        raise Malformed("the caller needs a user or a token")
    if app is not None:
        return Caller.claiming(Claim(narrowed, user=names.user(user), app=names.name(app, "app")))
    return Caller(names.user(user), narrowed, None, None, None, groups)


def scopes_of(scopes: Collection[str]) -> frozenset[str]:
    if len(scopes) > limits.SCOPES:
        raise Malformed(f"scopes are over the limit of {limits.SCOPES:,}")
    return frozenset(scopes)


def call_id_of(text: str) -> str:
    if not _CALL_ID(text):
        raise Malformed('call_id takes up to 64 letters, digits, "-" and "_"')
    return text


def request_of(
    caller: Caller,
    workspace: str,
    name: str,
    arguments: Mapping[str, object],
    addresses: Sequence[tuple[str, Access]],
    objects: Sequence[ObjectAccess],
    kind: Kind | None,
) -> Request:
    if not name:
        raise Malformed("tool is empty")
    if kind is None:
        raise Malformed("kind is unknown")
    if len(objects) > limits.RESOLVED_OBJECTS:
        raise Malformed(f"resolved_objects is over the limit of {limits.RESOLVED_OBJECTS} objects")
    request = Request(caller, workspace, name, arguments, objects, kind)
    if addresses:
        if len(addresses) > limits.ADDRESSES:
            raise Malformed(f"resolved_addresses is over the limit of {limits.ADDRESSES} addresses")
        request.resolved = [*(ObjectAccess(ADDRESS, *pair) for pair in addresses), *objects]
        request.resolved_addresses = len(addresses)
    return request
