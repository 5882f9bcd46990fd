"""The bearer tokens with which front ends, host applications and admins call the service."""

import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from hashlib import sha256
from pathlib import Path

from rolegate.model.errors import Error

ADMIN_TOKEN_FILE = "admin.token"  # noqa: S105


class Level(IntEnum):
    """What a token may call. Each level includes the ones before it."""

    FRONTEND = 1
    ACCOUNT = 2
    ADMIN = 3

    @property
    def variable(self) -> str:
        return f"ROLEGATE_{self.name}_TOKEN"


@dataclass(frozen=True, slots=True)
class TokenSource:
    """A variable or a file that holds tokens, separated by commas or white space."""

    name: str
    text: str = field(default="", repr=False)
    file: Path | None = None

    def whole(self) -> str:
        try:
            return self.file.read_text("utf-8-sig") if self.file else self.text
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise Error(f"cannot read {self.name} ({self.file}): {cause}") from None

    def read(self) -> list[str]:
        tokens = self.whole().replace(",", " ").split()
        # An unset shell variable must not leave the service open.
        if not tokens or not all(re.fullmatch("[!-~]+", token) for token in tokens):
            raise Error(f"{self.name} must hold one or more tokens of printable ASCII")
        return tokens


def source_of(variable: str, environment: Mapping[str, str] = os.environ) -> TokenSource | None:
    """Finds a secret in a variable, or in the file that VARIABLE_FILE names."""
    file_form = f"{variable}_FILE"
    if variable in environment and file_form in environment:
        raise Error(f"set {variable} or {file_form}, not both")
    if file_form in environment:
        return TokenSource(file_form, file=Path(environment[file_form]))
    return TokenSource(variable, environment[variable]) if variable in environment else None


def configured_tokens(environment: Mapping[str, str] = os.environ) -> dict[Level, TokenSource]:
    found = {level: source_of(level.variable, environment) for level in Level}
    return {level: source for level, source in found.items() if source}


def stored_admin_token(state: Path) -> TokenSource:
    return TokenSource("the admin token", file=state / ADMIN_TOKEN_FILE)


def least_token(needs: Level, state: Path | None) -> str | None:
    """Returns the least powerful token that is enough, from the environment or the state folder.

    Give `state` only for a service on this machine, so that its admin token is sent nowhere else.
    """
    sources = configured_tokens()
    if state and os.access(state / ADMIN_TOKEN_FILE, os.R_OK):
        sources.setdefault(Level.ADMIN, stored_admin_token(state))
    enough = [level for level in sources if level >= needs]
    return sources[min(enough)].read()[0] if enough else None


def generate_admin_token(state: Path) -> None:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    generate_token(state / ADMIN_TOKEN_FILE)


def generate_token(file: Path) -> None:
    """Writes a random token to the file, unless that exists already.

    The file has mode 0600, and appears only once it is complete.
    """
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, suppress(FileExistsError):
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, file)


class CallerTokens:
    def __init__(self, sources: Mapping[Level, TokenSource]) -> None:
        self._sources = sources
        self._levels: dict[bytes, Level] = {}
        self._faults: list[str] = []
        if faults := self.reload():
            raise Error(faults[0])

    def reload(self) -> list[str]:
        """Reads the tokens again, and returns the errors if they differ from the last time's.

        An unreadable file admits nobody.
        """
        levels: dict[bytes, Level] = {}
        faults = []
        for level, source in sorted(self._sources.items()):
            try:
                for token in source.read():
                    if levels.setdefault(_digest(token), level) is not level:
                        raise Error(f"{source.name} holds a token that a lesser level also has")
            except Error as fault:
                faults.append(str(fault))
        before, self._faults, self._levels = self._faults, faults, levels
        return [] if faults == before else faults

    def level_of(self, metadata: Iterable[tuple[str, str | bytes]]) -> Level | None:
        """Returns the level of the request's token, or None if it is missing or wrong."""
        for key, value in metadata:
            if key == "authorization" and isinstance(value, str):
                scheme, _, token = value.partition(" ")
                if scheme.lower() != "bearer":
                    return None
                # Digests are compared, so the time taken tells nothing about a token.
                return self._levels.get(_digest(token.strip()))
        return None


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()
