"""Validates the names of users, roles, groups and workspaces, wherever they come from.

Users, groups and objects get their names elsewhere, as in LDAP, and so may hold any punctuation but
"*". Names that are chosen here, as those of roles are, may hold only what needs no quotes.
"""

import re

from rolegate.common.rule_lines import LONE_HASH
from rolegate.common.text import printable
from rolegate.model import limits
from rolegate.model.errors import Malformed

ANY = "*"
ROLE_PREFIX = "role:"
GROUP_PREFIX = "group:"  # reserved only where the catalog has `groups = true`

_PLAIN = re.compile(rf"[A-Za-z0-9_.@|+-]{{1,{limits.NAME - len(ROLE_PREFIX)}}}").fullmatch
_PLAIN_OR_PREFIXED = re.compile(rf"[A-Za-z0-9_.@|+:-]{{1,{limits.NAME}}}").fullmatch
# Direction marks and zero-width spaces, which would let two names look the same.
_INVISIBLE = "\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
# The same, with control characters and surrogates.
_CONTROL = re.compile(f"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff{_INVISIBLE}]")
_STRIPPED = re.compile(f"[{_INVISIBLE}\u061c]")  # with the Arabic mark, which a name may hold
_NEED_QUOTES = {",": "a comma", '"': "a double quote"}
_COMMENT = re.compile(r"(?:^|\s)#")
_CLOSING = {"(": ")", "[": "]"}

# No name holds a "*", and no pattern one before a "%", so an escape is never literal text.
ESCAPE = "*%"
_PUNCTUATION = re.compile(r'[][(),"#]').search
_MISREAD = re.compile(f'[,"]|{LONE_HASH.pattern}')
_MISREAD_OR_BRACKET = re.compile(f"[][()]|{_MISREAD.pattern}")
_ESCAPED = re.compile(re.escape(ESCAPE) + "(2[2389C]|5[BD])")


def name(text: str, what: str) -> str:
    """Returns `text` if it is a valid name. Otherwise raises Malformed, calling it `what`."""
    if not _PLAIN_OR_PREFIXED(text):
        _refuse(what, text, _fault(text) or _punctuation_fault(text))
    return text


def punctuated(text: str, what: str) -> str:
    """Does what `name` does, but allows commas, quotes, "#" and any brackets."""
    if not _PLAIN_OR_PREFIXED(text):
        _refuse(what, text, _fault(text) or _escaped_fault(text))
    return text


def escaped(cell: str) -> str:
    """Returns a cell as it is stored and exported, such as "Sales*%2C EMEA" for "Sales, EMEA".

    Casbin's own adapters know no quotes. They split a cell at a comma, which would let a name forge
    a rule, and fail on an unbalanced bracket.
    """
    if not _PUNCTUATION(cell):
        return cell
    misread = _MISREAD if _balanced(cell) else _MISREAD_OR_BRACKET
    return misread.sub(lambda found: f"{ESCAPE}{ord(found[0]):X}", cell)


def unescaped(cell: str) -> str:
    """Undoes `escaped`. What that would not have written stays as it is, and so is no name."""
    if not isinstance(cell, str) or ESCAPE not in cell:  # a row's cell may also be bytes
        return cell
    text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), cell)
    return text if escaped(text) == cell else cell


def user(text: str) -> str:
    if not _PLAIN(text):
        _unprefixed(punctuated(text, "user"), "user")
    return text


def role(text: str) -> str:
    """Validates a role's name. It has no prefix, but must still fit a column with one."""
    if not _PLAIN(text):
        name(ROLE_PREFIX + _unprefixed(name(text, "role"), "role"), "role")
    return text


def group(text: str) -> str:
    """Validates a group's name. It has no prefix, but must still fit a column with one."""
    _unprefixed(punctuated(text, "group"), "group", GROUP_PREFIX)
    punctuated(GROUP_PREFIX + text, "group")
    return text


def is_group(subject: str) -> bool:
    """Returns whether a subject starts with "group:". A row's cell may also be bytes."""
    return subject[: len(GROUP_PREFIX)] == GROUP_PREFIX


def has_prefix(text: str, prefix: str) -> bool:
    """Returns whether `text` starts with the prefix, in any letter case."""
    return text[: len(prefix)].lower() == prefix


def workspace(text: str) -> str:
    return text if _PLAIN(text) else name(text, "workspace")


def workspace_or_any(text: str) -> str:
    return ANY if text == ANY else workspace(text)


def label(text: str, what: str) -> str:
    """Validates free text that people will read. It may be empty."""
    if len(text) > limits.NAME:
        raise Malformed(f"{what} is over the limit of {limits.NAME} characters")
    if _CONTROL.search(text):
        raise Malformed(f"{what} {quoted(text)} holds a control character")
    return text


def display_name(text: str) -> str:
    """Validates the name of a key or app, without the direction marks that keyboards add."""
    return label(_STRIPPED.sub("", text), "name")


def quoted(text: str) -> str:
    return '"' + printable(text, 80).replace('"', '\\"') + '"'


def _unprefixed(text: str, what: str, prefix: str = ROLE_PREFIX) -> str:
    if has_prefix(text, prefix):
        raise Malformed(f'{what} {quoted(text)} may not start with "{prefix}"')
    return text


def _refuse(what: str, text: str, fault: str | None) -> None:
    if fault:
        raise Malformed(f"{what} {quoted(text)} {fault}" if text else f"{what} is empty")


def _fault(text: str) -> str | None:
    if not text:
        return "is empty"
    if len(text) > limits.NAME:
        return f"is over the limit of {limits.NAME} characters"
    if _CONTROL.search(text):
        return "holds a control or invisible character"
    if text != text.strip():
        return "is padded with spaces"
    return 'holds a "*"' if ANY in text else None


def _escaped_fault(text: str) -> str | None:
    if len(escaped(text)) <= limits.NAME:
        return None
    return f"is over the limit of {limits.NAME} characters, where a comma or the like counts as 4"


def _punctuation_fault(text: str) -> str | None:
    for character, words in _NEED_QUOTES.items():
        if character in text:
            return f"holds {words}"
    if _COMMENT.search(text):
        return 'holds a "#" that would start a comment'
    return None if _balanced(text) else "holds an unbalanced bracket"


def _balanced(text: str) -> bool:
    expected = []
    for bracket in re.findall(r"[][()]", text):
        if bracket in _CLOSING:
            expected.append(_CLOSING[bracket])
        elif not expected or expected.pop() != bracket:
            return False
    return not expected
