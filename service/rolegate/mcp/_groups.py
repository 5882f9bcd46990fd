"""Reads a user's groups from the claims of a verified token, in the shapes that providers send."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from mcp.server.auth.provider import AccessToken

from rolegate.client import Caller
from rolegate.mcp._failures import ThrottledLog, logger

# The service ignores invalid group names, but lone surrogates or huge ones would fail the request.
_SENDABLE = re.compile("[^\ud800-\udfff]{1,255}").fullmatch
_MAY_BE_SEVERAL = re.compile(r"[\s,;|]").search
_IS_QUOTED = re.compile(r'["\\]').search  # then a separator may be part of a name
_IS_LDAP_NAME = re.compile(r"[A-Za-z]=").search


class TokenGroups:
    """The claim may be a list of names, an object keyed by name, or a string.

    A string is one name unless a `separator` is given, since nothing in "former ops" tells whether
    its holder is in "ops".
    """

    def __init__(
        self, claim: str | None, all_users: Collection[str] = (), separator: str | None = None
    ) -> None:
        self._name = claim
        self._all_users = tuple(all_users)
        self._separator = separator
        self._log = ThrottledLog()
        self._has_hinted = False

    def added_to(self, caller: Caller, token: AccessToken) -> Caller:
        groups = (*self._all_users, *self.claimed(token.claims or {}, caller.user))
        if not groups:
            return caller
        return replace(caller, groups=tuple(dict.fromkeys((*caller.groups, *groups))))

    def claimed(self, claims: Mapping[str, object], user: str) -> list[str]:
        """Returns the groups that the claim names, and logs whatever of it cannot be used."""
        if not self._name:
            return []
        values: Collection[object]
        match _claim(claims, self._name):
            case None | "":
                if _overflowed(claims, self._name):
                    self._log.warn(
                        "overflow",
                        f"the groups of {user!r} overflowed their token, which holds only a "
                        f"reference in place of the claim {self._name!r}, so none counts: have the "
                        "issuer send only this application's groups",
                    )
                return []
            case str(text):
                values = self._split(text, user)
            case Mapping() as roles:
                given = ((key, value) for key, value in roles.items() if value is not False)
                values = [key if _means_member(value) else None for key, value in given]
            case list() | tuple() as listed:
                values = listed
            case other:
                values = [other]
        groups = [value for value in values if isinstance(value, str) and _SENDABLE(value)]
        if len(groups) < len(values):
            self._log.warn(
                "unusable",
                f"the claim {self._name!r} of {user!r} holds something that is no group's name, "
                "and does not count: have the issuer send a list of strings",
            )
        return groups

    def _split(self, text: str, user: str) -> list[str]:
        if not self._separator:
            # Once is enough, since this is no fault where one group's name has a space.
            if not self._has_hinted and _MAY_BE_SEVERAL(text):
                self._has_hinted = True
                logger.warning(
                    "the claim %r of %r is one string, and counts as one group. If it lists "
                    "several, set --jwt-groups-separator (groups_separator in gateway.toml or "
                    "protect())",
                    self._name,
                    user,
                )
            return [text]
        if self._separator not in text:
            return [text]
        if _IS_QUOTED(text) or (self._separator.strip() in ("", ",") and _IS_LDAP_NAME(text)):
            self._log.warn(
                "unsplit",
                f"the claim {self._name!r} of {user!r} has quotes, escapes or an LDAP name, so it "
                "is not split, and counts as one group: have the issuer send a list of strings",
            )
            return [text]
        return [name for part in text.split(self._separator) if (name := part.strip(" "))]


def _means_member(value: object) -> bool:
    """Accepts `true`, and Zitadel's map from the id to the domain of each granting organization."""
    if isinstance(value, Mapping):
        is_granting = (str(id_).isdigit() and isinstance(of, str) for id_, of in value.items())
        return bool(value) and all(is_granting)
    return value is True


def _claim(claims: object, name: str) -> object:
    """Looks up a claim. A dot may separate nested keys, or be part of a key, as in Auth0's URLs."""
    if not isinstance(claims, Mapping):
        return None
    if name in claims:
        return claims[name]
    dots = (at for at, character in enumerate(name) if character == ".")
    inner = (_claim(claims.get(name[:at]), name[at + 1 :]) for at in dots)
    return next((found for found in inner if found is not None), None)


def _overflowed(claims: Mapping[str, object], name: str) -> bool:
    """Returns whether Entra left the groups out of the token because there are too many."""
    flagged = name == "groups" and claims.get("hasgroups") in (True, "true")
    return flagged or _claim(claims.get("_claim_names"), name) is not None
