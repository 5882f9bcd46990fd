"""Reads email addresses into one canonical spelling, so that they can be compared as strings.

The grammar is narrower than RFC 5322 on purpose. If two mail libraries could read a string as
different addresses, or as several, it is rejected.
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
_LIST_ITEMS = re.compile(r'(?:"[^"]*+"|[^,;])++').findall
_ASCII_LOWER = {c: c + 32 for c in range(ord("A"), ord("Z") + 1)}


def address(text: str) -> str | None:
    """Returns the address in `text`, bare or as `Name <address>`. Returns None for all else."""
    if len(text) <= _SHORT and _CANONICAL(text):
        return text
    if len(text) > limits.ADDRESS_TEXT or not _legible(text):
        return None
    named = _NAMED.fullmatch(text)
    return _bare(named[1] if named else text)


def split(text: str) -> list[str]:
    """Cuts a list of addresses at each comma or semicolon that is not in a quoted name."""
    if len(text) > limits.OBJECT_TEXT:  # a front end may have cut it short
        return [text]
    return [part for found in _LIST_ITEMS(text) if (part := found.strip(" "))] or [text]


def unicode_domain(text: str) -> str | None:
    """Returns the domain if it is not ASCII. Encoding one is 100 times slower than the rest."""
    _, at, domain = text.rpartition("@")
    return domain if at and not domain.isascii() and len(text) <= limits.ADDRESS_TEXT else None


def pattern(text: str) -> str:
    """Returns a grant's pattern in canonical form: an address, `*@DOMAIN` or `*`."""
    if text == ANY or (len(text) <= _SHORT and _CANONICAL(text)):
        return text
    if len(text) <= _LONGEST and _legible(text):
        if text.startswith("*@") and (name := domain(text[2:])):
            return f"*@{name}"
        # In a policy file a leading "#" would start a comment.
        if not text.startswith("#") and (bare := _bare(text)):
            return bare
    raise Malformed(
        f"{quoted(text)} is not an address, *@DOMAIN or *",
        plain=f"{quoted(text)} is neither one address nor a whole domain, as in *@example.com",
    )


def patterns_over(canonical: str) -> tuple[str, str, str]:
    """Returns every pattern that could cover an address or a narrower pattern."""
    return canonical, "*@" + canonical.rpartition("@")[2], ANY


def overlap(ours: Collection[str], theirs: Collection[str]) -> frozenset[str]:
    """Returns patterns for exactly the addresses that both sets of patterns cover."""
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
    """Returns a domain in lower case and ASCII, or None if it is invalid."""
    text = text.translate(_ASCII_LOWER)
    if not text.isascii():
        text = _encoded(text)
    return text if len(text) <= _LONGEST - 2 and _DOMAIN.fullmatch(text) else None


@lru_cache(maxsize=1024)
def _encoded(domain: str) -> str:
    """Returns a domain in its "xn--" form, or "" if it is invalid."""
    # idna would encode a long label before refusing it, in quadratic time.
    if max(map(len, domain.split("."))) > _LONGEST_LABEL:
        return ""
    try:
        return idna.encode(domain, strict=True).decode("ascii")
    except UnicodeError:
        return ""
