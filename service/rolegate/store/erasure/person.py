"""The ways in which stored data names one person, and what replaces each. It does no I/O.

An id can be any word, such as "42" or "bill", and a workspace can enter any name or email for its
users. So other people's records lose the id only from fields that hold a user, and otherwise only
what the operator has confirmed. Workspaces, roles, groups and permissions keep their names.
"""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from rolegate.model import addresses
from rolegate.model.events import RULE, TYPES, CatalogEvent, Text
from rolegate.model.invitations import Invitation
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, escaped
from rolegate.model.objects import ADDRESS
from rolegate.store.sql.event_json import Json

# A word ends where no id or address could go on, so "mina" is not found in "mina.b" or "okta:mina".
_WORD = r"(?<![\w@|+-])(?<!\w[.:])(?:{})(?![\w@|+-]|[.:]\w)"
_PREFIX = re.compile(f"{ROLE_PREFIX}|{GROUP_PREFIX}")
_QUOTED = re.compile('".*"')
ESCAPE = re.compile(r"(\\(?:u[0-9a-f]{4}|.))")  # in JSON, where it would join the word after it


class Aliases(NamedTuple):
    """What stands for a person besides their id. An unfinished erasure stores it."""

    emails: Sequence[str] = ()  # canonical; the position of each is part of what replaces it
    names: Sequence[str] = ()
    confirmed: Sequence[str] = ()  # the emails and names that the operator gave
    invitations: Sequence[str] = ()  # the ids of those that were sent to an email of theirs

    def merged(self, other: "Aliases") -> "Aliases":
        return Aliases(*([*dict.fromkeys([*a, *b])] for a, b in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Person:
    user: str
    pseudonym: str
    aliases: Aliases
    # Pairs of someone else and an email that is still theirs to use, so that their history must go
    # on naming it. "*" stands for everyone, if the email is another person's own.
    in_use: Set[tuple[str, str]] = field(default_factory=frozenset)

    @property
    def terms(self) -> list[str]:
        """Text that has none of these, in any letter case, does not mention the person."""
        return [*self._spellings, *self.aliases.emails, *self.aliases.names]

    @cached_property
    def confirmed(self) -> list[str]:
        """What is replaced in other people's records. It lacks the emails that others have too."""
        return [text for text in self.aliases.confirmed if (ANY, text) not in self.in_use]

    def is_mentioned(self, *values: object) -> bool:
        """Returns whether any text in the values, or in their lists and dicts, mentions them."""
        return any(self._any_word.search(_PREFIX.sub(" ", text)) for text in _texts(values))

    def note(self, text: str, holder: str = "") -> str:
        """Returns what replaces free text in the records of `holder`."""

        def replacement(word: re.Match[str]) -> str:
            is_email = word[0] != self.user and canonical(word[0]) in self.aliases.emails
            return self.address(word[0], self.user) if is_email else self.pseudonym

        words = self._own_word if holder == self.user else self._confirmed_word
        return words.sub(replacement, text)

    def address(self, text: str, holder: str) -> str:
        """Returns what replaces an address in the past of `holder`.

        It keeps the domain, so that a grant of `*@DOMAIN` covers it as before. In their own past,
        `ID@DOMAIN` counts as theirs too, or it would show whom the pseudonym stands for.
        """
        local, at, domain = (email := canonical(text)).rpartition("@")
        is_theirs = email in self.confirmed and (holder, email) not in self.in_use
        if not (at and (holder == self.user or is_theirs)):
            return text
        if canonical(self.user) in (local, email):
            return f"{self.pseudonym}@{domain}"
        if email in self.aliases.emails:
            return f"{self.pseudonym}.{self.aliases.emails.index(email) + 1}@{domain}"
        return text

    def object(self, kind: str, text: str, holder: str) -> str:
        """Returns what replaces an address or an object, such as their own "/home/mina/**".

        In someone else's past only a whole email is replaced, since "42" may well be a ticket.
        """
        if (new := self.address(text, holder)) != text or kind == ADDRESS or holder != self.user:
            return new
        return self.note(text, holder)

    def cells(self, cells: Sequence[str]) -> list[str]:
        """Returns what replaces a rule's cells."""
        new = list(cells)
        if cells[0] == "p" and len(cells) in (5, 6):
            new[-2] = self.object(cells[3] if len(cells) == 6 else ADDRESS, cells[-2], cells[1])
        if new[1:2] == [self.user]:
            new[1] = self.pseudonym
        return new

    def actor(self, text: str, *, is_id: bool = False) -> str:
        """Returns what replaces a change's author. An id that equals an alias is someone else's."""
        is_alias = text in self.confirmed or addresses.address(text) in self.confirmed
        return self.pseudonym if text == self.user or (is_alias and not is_id) else text

    def event(self, stored: Json, user: str) -> Json:
        """Returns what replaces a stored event of an entry that is filed under `user`."""
        kind = stored["type"]
        if kind == RULE:
            return stored | {"cells": self.cells(stored["cells"])}
        if issubclass(TYPES.get(kind, Text), CatalogEvent):  # it must go on matching the catalog
            return stored
        if kind == Text.type_name and user == self.user:  # it quotes the name of a key
            texts = "text", "redacted"
            stored = stored | {name: _QUOTED.sub('""', stored.get(name, "")) for name in texts}
        holder = map(str.strip, stored.get("text", "").split(", ")[1:2])  # of an invalid row
        if not self._spellings.isdisjoint(holder):
            user = self.user
        if kind == Invitation.type_name and stored["id"] in self.aliases.invitations:
            email = self.address(stored["email"], self.user)
            return self._fields(stored, self.user) | {"email": email}
        return self._fields(stored, user)

    def details(self, stored: Json, user: str) -> Json:
        """Returns what replaces the details of a decision about `user`."""
        new = dict(stored)
        if "address" in stored:
            new["address"] = self.address(stored["address"], user)
        if "object" in stored:
            new["object"] = self.object(stored["kind"], stored["object"], user)
        if used := stored.get("objects"):
            new["objects"] = self._field("objects", used, user)
        return new

    def _fields(self, stored: Json, user: str) -> Json:
        return {name: value and self._field(name, value, user) for name, value in stored.items()}

    def _field(self, name: str, value: Any, user: str) -> Any:
        """Returns what replaces a field of a decision, or of any type of event."""
        match name:
            case "user" if value == self.user:
                return self.pseudonym
            case "display_name" | "email" | "name" | "reason" if user == self.user:
                return ""
            case "name" | "reason" | "text" | "redacted":
                return self.note(value, user)
            case "arguments" | "named_arguments" if user == self.user:
                return ""
            case "arguments" | "named_arguments":
                return "".join(self.note(part, user) for part in ESCAPE.split(value))
            case "email":
                return self.address(value, user)
            case "restrictions" if value["addresses"]:
                allowed = sorted(self.address(one, user) for one in value["addresses"])
                return value | {"addresses": allowed}
            case "objects" | "grants":  # each is a kind, an object and an access
                return [[kind, self.object(kind, text, user), how] for kind, text, how in value]
            case "credential":
                return self.event(value, user)
        return value

    @cached_property
    def _spellings(self) -> set[str]:
        """Their id as it is, in a row, and in a quoted cell."""
        return {self.user, escaped(self.user), self.user.replace('"', '""')}

    @cached_property
    def _any_word(self) -> re.Pattern[str]:
        return self._pattern(self.terms)

    @cached_property
    def _own_word(self) -> re.Pattern[str]:
        # A display name such as "payroll" must not hide which files they opened.
        return self._pattern([*self._spellings, *self.aliases.emails, *self.confirmed])

    @cached_property
    def _confirmed_word(self) -> re.Pattern[str]:
        return self._pattern(self.confirmed)

    def _pattern(self, words: Iterable[str]) -> re.Pattern[str]:
        """Returns a pattern for whole words. Only emails match in any letter case."""
        longest_first = sorted(words, key=len, reverse=True)
        each = (f"(?{'i' * (w in self.aliases.emails)}:{re.escape(w)})" for w in longest_first)
        return re.compile(_WORD.format("|".join(each) or "(?!)"))


def canonical(email: str) -> str:
    """Returns an address as rules spell it, and any other text in lower case."""
    return addresses.address(email) or email.lower()


def _texts(values: Iterable[object]) -> Iterable[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from _texts(inner for name, inner in value.items() if name != "type")
        elif isinstance(value, list | tuple):
            yield from _texts(value)
