"""Reads a user's groups from another issuer's verified token."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from mcp.server.auth.provider import AccessToken

from rolegate.client import Caller
from rolegate.mcp._failures import ThrottledLog

# The service ignores invalid group names, but lone surrogates or huge ones would fail the request.
_SENDABLE = re.compile("[^\ud800-\udfff]{1,255}").fullmatch


class TokenGroups:
    def __init__(self, claim: str | None, all_users: Collection[str]) -> None:
        self._claim = claim
        self._all_users = tuple(all_users)
        self._log = ThrottledLog()

    def added_to(self, caller: Caller, token: AccessToken) -> Caller:
        groups = (*self._all_users, *self._claimed(token.claims or {}, caller.user))
        if not groups:
            return caller
        return replace(caller, groups=tuple(dict.fromkeys((*caller.groups, *groups))))

    def _claimed(self, claims: Mapping[str, object], user: str) -> list[str]:
        if not self._claim:
            return []
        found = _find(claims, self._claim)
        if found is None and _overflowed(claims, self._claim):
            self._log.warn(
                "overflow",
                f"the groups of {user!r} overflowed their token, which holds only a reference to "
                "them, so none counts: have the issuer send only this application's groups",
            )
        values = found if isinstance(found, list | tuple) else [found]
        return [value for value in values if isinstance(value, str) and _SENDABLE(value)]


def _find(claims: object, name: str) -> object:
    """Looks up a claim. A dot may separate nested keys, or be part of a key, as in Auth0's URLs."""
    if not isinstance(claims, Mapping):
        return None
    if name in claims:
        return claims[name]
    dots = (at for at, character in enumerate(name) if character == ".")
    inner = (_find(claims.get(name[:at]), name[at + 1 :]) for at in dots)
    return next((found for found in inner if found is not None), None)


def _overflowed(claims: Mapping[str, object], name: str) -> bool:
    """Returns whether Entra left the groups out of the token because there are too many."""
    flagged = name == "groups" and claims.get("hasgroups") in (True, "true")
    return flagged or _find(claims.get("_claim_names"), name) is not None
