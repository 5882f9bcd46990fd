"""Guesses which arguments hold addresses and objects, by name, format and description."""

import re
from collections.abc import Sequence

from rolegate.cli.scan.listing import Field
from rolegate.mcp.guard.shapes import ANY_KEY
from rolegate.model.depth import WORD, Depth
from rolegate.model.objects import ADDRESS

FILE, RECIPIENT, SITE, REPO, OWNER = "file", "recipient", "site", "repo", "owner"
_NAMED = (REPO, "account", "bucket", "channel", "database", "project")
TYPE_OF = {FILE: "path", RECIPIENT: "address", SITE: "url"} | dict.fromkeys(
    (*_NAMED, OWNER), "name"
)

_SAME = {
    "addresses": "address",
    "addr": "address",
    "directories": "directory",
    "dir": "directory",
    "subdirectories": "subdirectory",
    "repositories": REPO,
    "repository": REPO,
}

_FORMATS = {
    **dict.fromkeys(("path", "filepath", "directorypath", "dirpath", "directory"), FILE),
    **dict.fromkeys(("uri", "url", "iri", "urireference", "irireference"), SITE),
}
_NO_OBJECT_FORMATS = {"date", "datetime", "time", "duration", "binary", "byte"}

_SENDER = {"from", "sender", "sendas", "fromaddress", "fromemail"}
_RECIPIENT = {"to", "cc", "bcc", "recipient", "replyto", "attendee", "invitee"}
_EMAIL = {"email", "emailaddress", "mail"}
_PATH = {"path", "filepath", "pathname", "dirpath", "file", "directory", "cwd", "workdir"}
_OTHER_PATHS = {"json", "x", "url", "api", "field"}  # as in jsonPath
_URL = {"url", "uri", "href", "endpoint", "webhook"}
# These hold a path in some tools, and something else in others.
_MAYBE_PATH = {"source", "src", "destination", "dest", "dst", "target", "from", "to", "folder"}
_ABOUT_MAIL = _EMAIL | {"send", "reply", "forward", "draft", "subject", "cc", "imap", "mailbox"}
_ABOUT_FILES = {"file", "directory", "folder", "path"}
_ON_THE_SURFACE = {("list", "directory"), ("create", "directory"), ("file", "info")}
_GOES_DOWN = {"recursive", "recursively", "subdirectory", "subfolder", "depth"}


def words(text: str) -> list[str]:
    """Splits prose, camelCase or snake_case into words, in lower case and in the singular."""
    found = (word.lower() for word in WORD.findall(text))
    return [_SAME.get(word) or re.sub("(?<![as])s$", "", word) for word in found]


class Guesser:
    """Guesses for one tool, since what `from`, `to` and `source` hold depends on the tool."""

    def __init__(self, name: str, description: str, fields: Sequence[Field]) -> None:
        keys = set(words(" ".join(field.keys[-1] for field in fields)))
        named, described = set(words(name)), set(words(description))
        self.beside_repo = REPO in keys
        # Trust the name over the description, since a file tool's may mention email.
        self._mail = bool((named | keys) & _ABOUT_MAIL) or (
            not named & _ABOUT_FILES and bool(described & _EMAIL)
        )
        self._files = not self._mail and bool((named | described) & _ABOUT_FILES)
        on_the_surface = any(map(named.issuperset, _ON_THE_SURFACE))
        # The depth to suggest for paths.
        self.depth: Depth = "shallow" if on_the_surface else "unknown"
        if (keys | described) & _GOES_DOWN:
            self.depth = "deep"

    def kind(self, field: Field) -> str | None:
        shape = field.shape
        form = "".join(words(shape.text("format"))[:2])
        name = words(next((key for key in reversed(field.keys) if key != ANY_KEY), "")) or [""]
        if form in _NO_OBJECT_FORMATS or shape.said("contentEncoding"):
            return None
        if form.endswith("email"):
            return _party(field) or RECIPIENT
        if form in _FORMATS:
            return _FORMATS[form]
        if "string" not in shape.types and not shape.is_unknown:
            return self._named(name) if name[-1] == "id" else None
        return self._address(field, name) or self._location(field, name) or self._named(name)

    def _address(self, field: Field, name: list[str]) -> str | None:
        said, whole = set(words(field.description)), "".join(name)
        is_said = bool(said & {"address", "recipient", "sender"}) or "@" in field.description
        if name[-1] in _EMAIL or name[-2:] == ["email", "address"]:
            return _party(field) or RECIPIENT
        if name[-1] == "mailbox":  # more often an IMAP folder
            is_said = (is_said and "folder" not in said) or "@" in str(field.default)
            return ADDRESS if is_said else None
        if whole in ("from", "to"):
            return _party(field) if self._mail or is_said else None
        is_party = whole in _SENDER | _RECIPIENT or name[-1] in ("address", RECIPIENT, "cc", "bcc")
        return _party(field) if is_party else None

    def _location(self, field: Field, name: list[str]) -> str | None:
        last, said = name[-1], set(words(field.description))
        if last in _URL:
            return SITE
        if last in _PATH:
            return None if _OTHER_PATHS.intersection(name[-2:-1]) else FILE
        if "".join(name[-2:]).endswith("filename"):  # inside an attachment it is only a label
            return FILE if "path" in said or (len(field.steps) == 1 and not self._mail) else None
        if last in _MAYBE_PATH or last in ("attachment", "input", "output", "location", "root"):
            if said & {"path", "url"}:
                return FILE if "path" in said else SITE
            return FILE if self._files and last in _MAYBE_PATH else None
        return None

    def _named(self, name: list[str]) -> str | None:
        *_, thing = name[:-1] if name[1:] and name[-1] in ("name", "id") else name
        return thing if thing in _NAMED or (thing == OWNER and self.beside_repo) else None


def _party(field: Field) -> str | None:
    """Returns the kind of an address, sender or recipient, going by the nearest key that tells."""
    for key in reversed(field.keys):
        name = {*words(key), "".join(words(key))}
        if name & _RECIPIENT:
            return RECIPIENT
        if name & (_SENDER | {"mailbox", "account"}):
            return ADDRESS
    return None
