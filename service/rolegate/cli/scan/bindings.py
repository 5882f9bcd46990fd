"""Guesses which arguments hold addresses and objects, and suggests bindings for them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rolegate.cli.scan.listing import Field, ListedEntry, fields_in
from rolegate.common import selectors
from rolegate.common.text import printable
from rolegate.formats.toml_file import comment, string
from rolegate.mcp.guard.shapes import ANY_KEY
from rolegate.model import names
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.depth import WORD, Depth
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS

FILE, RECIPIENT, SITE, REPO, OWNER = "file", "recipient", "site", "repo", "owner"
_NAMED = (REPO, "account", "bucket", "channel", "database", "project")
AMOUNT = "amount"
FLAGS = ("force", "overwrite", "permanent")  # booleans that make a call harder to undo
TYPE_OF = {FILE: "path", RECIPIENT: "address", SITE: "url", AMOUNT: "number"}
TYPE_OF |= dict.fromkeys((*_NAMED, OWNER, *FLAGS), "name")
# A kind for each other spelling, since one catalog may have servers that differ.
_RECIPIENTS, _RELATIVE, _URI = "recipients", "relative-file", "file-uri"
_WINDOWS, _MACOS = "windows-file", "macos-file"
TYPE_OF |= {_RECIPIENTS: "address-list", _RELATIVE: "relative-path", _URI: "file-uri"}
TYPE_OF |= {_WINDOWS: "windows-path", _MACOS: "macos-path"}

_SAME = {
    "addresses": "address",
    "addr": "address",
    "directories": "directory",
    "dir": "directory",
    "subdirectories": "subdirectory",
    "repositories": REPO,
    "repository": REPO,
    "permanently": "permanent",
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
_AMOUNTS = {"amount", "price", "total", "cost", "budget", "fee"}
_UNITS = {"cent", "usd", "eur", "in", "minor", "unit"}  # as in amount_in_cents
_SEPARATED = re.compile(r"(?:comma|semicolon)s?\b", re.IGNORECASE).search
_FILE_URI = re.compile(r"\bfile:(?:/|,| or\b| UR[IL])|\bfile UR[IL]", re.IGNORECASE).search
_SYSTEMS = {
    _WINDOWS: re.compile(r"\b[A-Za-z]:[\\/](?!/)|\bWindows\b").search,
    _MACOS: re.compile(r"\bmac ?OS\b", re.IGNORECASE).search,
    FILE: re.compile(r"\b(?:Linux|POSIX|Unix)\b|(?<![\w:/])/(?:home|tmp|srv|var|path)/").search,
}
_GOES_DOWN = {"recursive", "recursively", "subdirectory", "subfolder", "depth"}

# A comment in an entry that starts with this marks the quoted arguments as unbound on purpose, so
# `scan --against` does not report them.
NOT_BOUND = "Not bound:"


def words(text: str) -> list[str]:
    """Splits prose, camelCase or snake_case into words, in lower case and in the singular."""
    found = (word.lower() for word in WORD.findall(text))
    return [_SAME.get(word) or re.sub("(?<![as])s$", "", word) for word in found]


class Guesser:
    """Guesses by name, format and description. What `from` or `to` holds depends on the tool."""

    def __init__(self, name: str, description: str, fields: Sequence[Field]) -> None:
        keys = set(words(" ".join(field.keys[-1] for field in fields)))
        named, described = set(words(name)), set(words(description))
        self.beside_repo, self._description = REPO in keys, description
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
        # One argument's word goes for the others, so that `to` and `cc` share their grants.
        self._lists_recipients = any(
            _SEPARATED(field.description) and self.kind(field) == RECIPIENT for field in fields
        )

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
        if "boolean" in shape.types:
            return next((flag for flag in FLAGS if flag in name), None)
        if _AMOUNTS.intersection([word for word in name if word not in _UNITS][-1:]):
            return AMOUNT
        if "string" not in shape.types and not shape.is_unknown:
            return self._named(name) if name[-1] == "id" else None
        return self._address(field, name) or self._location(field, name) or self._named(name)

    def spelled(self, kind: str, field: Field) -> str:
        """Returns the kind whose type fits the way in which the field is described."""
        own = f"{field.description} {field.default or ''} {field.shape.said('examples')}"
        said = f"{own} {self._description}"
        if kind == RECIPIENT:
            return _RECIPIENTS if self._lists_recipients else kind
        if kind in (FILE, SITE) and _FILE_URI(said) and "http" not in said.lower():
            return _URI
        if kind != FILE:
            return kind
        # A search's description may call its patterns relative, and not its path.
        for text in (own, "" if "pattern" in words(self._description) else self._description):
            if found := {"relative", "absolute"}.intersection(words(text)):
                if found == {"relative"}:
                    return _RELATIVE
                break
        systems = [system for system, is_named in _SYSTEMS.items() if is_named(said)]
        return systems[0] if len(systems) == 1 else kind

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


@dataclass(frozen=True)
class Guess:
    field: Field
    kind: str
    access: Access
    spelled: str  # the kind to suggest, which has the type for this field's spelling

    @property
    def is_literal(self) -> bool:
        """Whether it goes under `addresses`, which takes only required top-level arguments."""
        return self.kind == ADDRESS and self.field.steps == (selectors.Step(self.field.keys[0]),)


class BindingDraft:
    """The bindings to suggest for one entry, with cautions for whoever reviews the draft."""

    def __init__(self, entry: ListedEntry) -> None:
        self._entry, self._fields = entry, fields_in(entry.schema)
        self._guesser = Guesser(entry.own_name, entry.description, self._fields.values)
        self._reads = entry.kind != "tool" or bool(entry.read_only_hint)
        found = [(field, kind) for field in self._fields.values if (kind := self._kind(field))]
        sends = any(kind == RECIPIENT for _, kind in found)
        self.guesses: list[Guess] = []
        self.bound: list[Guess] = []
        self._unbound: list[str] = []
        for field, kind in found:
            if any(other.field.steps == field.steps for other in self.guesses):
                continue
            attached = sends and kind == FILE and "attachment" in words(" ".join(field.keys))
            spelled = kind if entry.kind == "resource" else self._guesser.spelled(kind, field)
            guess = Guess(field, kind, READ if self._reads or attached else WRITE, spelled)
            self.guesses.append(guess)
            if why := self._obstacle(guess):
                self._unbound.append(f"{NOT_BOUND} {string(field.selector)}, since {why}.")
            else:
                self.bound.append(guess)

    def comments(self, kinds: Mapping[str, str]) -> Iterator[str]:
        """Yields the comment lines. `kinds` maps each suggested kind to its name in the catalog."""
        depth = self._guesser.depth
        addresses = {g.field.selector: g.access for g in self.bound if g.is_literal}
        objects = {
            guess.field.selector: f"{kinds.get(guess.spelled, guess.kind)}:{guess.access}"
            + (f":{depth}" if guess.kind == FILE and depth != "unknown" else "")
            for guess in self.bound
            if not guess.is_literal
        }
        for key, table in (("addresses", addresses), ("objects", objects)):
            if pairs := ", ".join(f"{string(name)} = {string(table[name])}" for name in table):
                yield comment(f"{key} = {{ {pairs} }}")
        yield from map(comment, [*self._cautions(), *self._unbound])

    def _kind(self, field: Field) -> str | None:
        kind = self._guesser.kind(field)
        if self._reads and kind in (AMOUNT, *FLAGS):  # a filter, or a refresh
            return None
        if self._entry.kind != "resource":
            return kind
        if f"{{+{field.keys[0]}}}" in self._entry.name:
            return FILE
        return None if kind in (FILE, SITE) else kind  # one segment of a URI holds neither

    def _obstacle(self, guess: Guess) -> str | None:
        """Returns why the guess should not be bound, or None if it should."""
        field = guess.field
        if not _can_be_spelled(guess):
            return "no selector can spell it"
        if clash := next((g.field for g in self.bound if _clash(g.field, field)), None):
            return f"{quoted(clash.selector)} refuses a call of that shape"
        is_filter = self._entry.read_only_hint and field.steps[-1].optional
        is_filter = is_filter and guess.kind in (ADDRESS, RECIPIENT)
        if is_filter and {"from", "sender", "to", RECIPIENT} & {*words(field.keys[-1])}:
            return "it seems only to filter a search"
        return None

    def _cautions(self) -> Iterator[str]:
        for guess in self.bound:
            field, name = guess.field, quoted(guess.field.selector)
            if default := _default(guess):
                yield f'Without {name} the server {default}, unchecked. Drop the "?" to require it.'
            is_repo = "repo" in words(field.keys[-1])
            if guess.spelled == FILE and self._guesser.beside_repo and not is_repo:
                yield f"{name} may be relative to the repository. If so, use a relative-path kind."
            if guess.kind in FLAGS:
                yield f"Grant {guess.kind} as false to everyone, and as true to those who need it."
        for field, above in self._fields.circular:
            if any(g.field.keys[: len(above.keys)] == above.keys for g in self.guesses):
                yield f"{quoted(field.selector)} nests without end, and nothing in it is checked."
        if not self._fields.whole:
            yield "Its schema is too large to read to the end, so look for more arguments."


def _can_be_spelled(guess: Guess) -> bool:
    selector = guess.field.selector
    try:
        names.name(selector, "selector")
    except Malformed:
        return False
    parses = guess.is_literal or selectors.parse(selector) == guess.field.steps
    return parses and selector.isprintable()


def _clash(one: Field, other: Field) -> bool:
    """Returns whether the two need different shapes at one key, so no call could satisfy both."""
    for ours, theirs in zip(one.steps, other.steps, strict=False):
        if ours.key != theirs.key or ours.lists != theirs.lists:
            return ours.key == theirs.key
    return True


def _default(guess: Guess) -> str | None:
    """Describes what the server does if the argument is absent. Returns None if it does nothing."""
    field = guess.field
    if field.default:
        return f"uses {printable(json.dumps(field.default, ensure_ascii=False), 80)}"
    if guess.kind in FLAGS:
        return None
    said = {"default", "omit", "omitted"}.intersection(words(field.description))
    in_a_list = field.parent and field.parent.shape.items is field.shape
    # An absent recipient or list means none. An absent sender or folder means the server's default.
    needed = field.steps[-1].optional and not in_a_list and guess.kind != RECIPIENT
    optional = any(step.optional for step in field.steps)
    return "may use a default" if needed or (said and optional) else None
