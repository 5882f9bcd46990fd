"""Reads addresses into one canonical spelling, so that whole strings can be compared.

The grammar is narrower than RFC 5322 on purpose: a string that two mail libraries could read as
different addresses, or as several, is no address.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

import idna

from rolegate.model import limits
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted

Access = Literal["read", "write"]
READ: Access = "read"
WRITE: Access = "write"

_LONGEST = 254
_LONGEST_LABEL = 63
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_DOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_ATOM = r"[a-z0-9!#$%&'+/=?^_`{|}~\x80-\U0010ffff-]+"
_LOCAL = re.compile(rf"{_ATOM}(?:\.{_ATOM})*")
# Most addresses are short and already canonical. At this length no label can be too long.
_SHORT = 64
_CANONICAL = re.compile(
    r"[a-z0-9_+-]++(?:\.[a-z0-9_+-]++)*+@[a-z0-9_]++(?:[.-][a-z0-9_]++)*+"
).fullmatch
_WORD = r'[^@<>,;:"\\()\[\]]'
_NAMED = re.compile(rf'(?:{_WORD}|"[^@<>"\\]*"|\({_WORD}*\))*<([^<>]*)>')
_ASCII_LOWER = {c: c + 32 for c in range(ord("A"), ord("Z") + 1)}


def address(text: str) -> str | None:
    """The one address in `text`, bare or as `Name <address>`; None if it is anything else."""
    if len(text) <= _SHORT and _CANONICAL(text):
        return text
    if len(text) > limits.ADDRESS_TEXT or not _legible(text):
        return None
    named = _NAMED.fullmatch(text)
    return _bare(named[1] if named else text)


def unicode_domain(text: str) -> str | None:
    """The domain that `address` would have to encode, which costs a hundred times all the rest."""
    _, at, domain = text.rpartition("@")
    return domain if at and not domain.isascii() and len(text) <= limits.ADDRESS_TEXT else None


def pattern(text: str) -> str:
    """What a grant names: an address, `*@DOMAIN` or `*`."""
    if text == ANY or (len(text) <= _SHORT and _CANONICAL(text)):
        return text
    if len(text) <= _LONGEST and _legible(text):
        if text.startswith("*@") and (name := domain(text[2:])):
            return f"*@{name}"
        # In a policy file a leading "#" would start a comment.
        if not text.startswith("#") and (bare := _bare(text)):
            return bare
    raise Malformed(f"{quoted(text)} is not an address, *@DOMAIN or *")


def patterns_over(canonical: str) -> tuple[str, str, str]:
    """The only patterns that could cover an address, or a narrower pattern."""
    return canonical, "*@" + canonical.rpartition("@")[2], ANY


def overlap(ours: Collection[str], theirs: Collection[str]) -> frozenset[str]:
    """Patterns for exactly the addresses that both sets of patterns cover."""
    return frozenset(
        narrow
        for some, others in ((ours, theirs), (theirs, ours))
        for narrow in some
        if any(wide in others for wide in patterns_over(narrow))
    )


def _legible(text: str) -> bool:
    # Mail libraries decode =?charset?…?= even inside an address, and it can hide an "@".
    return text.isprintable() and "=?" not in text


def _bare(text: str) -> str | None:
    local, _, written = text.partition("@")
    local = local.translate(_ASCII_LOWER)
    if not _LOCAL.fullmatch(local) or not (name := domain(written)):
        return None
    return f"{local}@{name}" if len(local) + 1 + len(name) <= _LONGEST else None


def domain(text: str) -> str | None:
    """In lower case and ASCII; None if it is no domain."""
    text = text.translate(_ASCII_LOWER)
    if not text.isascii():
        text = _encoded(text)
    return text if len(text) <= _LONGEST - 2 and _DOMAIN.fullmatch(text) else None


@lru_cache(maxsize=1024)
def _encoded(domain: str) -> str:
    """Empty if it is no domain."""
    # idna would encode a long label before refusing it, in quadratic time.
    if max(map(len, domain.split("."))) > _LONGEST_LABEL:
        return ""
    try:
        return idna.encode(domain, strict=True).decode("ascii")
    except UnicodeError:
        return ""
