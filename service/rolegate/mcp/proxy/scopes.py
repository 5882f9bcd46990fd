"""How an issuer spells the catalog's permissions as OAuth scopes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

ScopeMode = Literal["narrow", "step-up", "ignore"]

# RFC 6749, 3.3. Such a word is also safe between the quotes of a challenge.
is_scope = re.compile(r"[!#-\[\]-~]+").fullmatch


@dataclass(frozen=True)
class ScopeNames:
    prefix: str = ""
    bare: bool = False  # clients ask with the prefix, but the issuer leaves it out of tokens

    def permissions(self, scopes: Iterable[str]) -> list[str]:
        """A scope without the prefix belongs to some other API, and so grants nothing here."""
        prefix = "" if self.bare else self.prefix
        return [scope.removeprefix(prefix) for scope in scopes if scope.startswith(prefix)]

    def to_request(self, permissions: Iterable[str]) -> list[str]:
        return [self.prefix + permission for permission in permissions if is_scope(permission)]
