"""Reads the other ways in which servers spell a path. `paths.py` matches the results.

Each reader returns a value that it would read as itself again, or None if the path is not safe.
"""

import re
from collections.abc import Callable
from unicodedata import normalize
from urllib.parse import unquote

from rolegate.common.loose_paths import folded_path
from rolegate.common.text import loosely
from rolegate.model import limits, paths
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted

# Servers differ in whether they decode, and no encoder hides a letter, a digit, "." or "/".
_URI = re.compile(r"file://(/(?:[^%?#]|%(?!2[def]|3\d|[46][^0]|[57][\da])[\da-f]{2})*+)", re.I)
_DRIVE = re.compile(r"/[a-z][:|](?:/|$)", re.IGNORECASE).match
_WINDOWS = re.compile(
    r"(?:(?://\?/)?(?P<drive>[a-z]:)|//(?:\?/unc/)?(?P<server>\w[\w.-]*+\$?)(?=/[^/]))"
    r"(?P<rest>/.*)",
    re.IGNORECASE | re.ASCII | re.DOTALL,
).fullmatch
# Windows has second names for a file, which would get round a protection: PAYROL~1 and a::$DATA.
_SECOND_NAME = r"(?:^|/)[^/.]{0,7}~[0-9]{1,6}(?:\.[^/.]{0,3})?[. ]*+(?:/|$)|:\$"
_ILLEGAL_ON_WINDOWS = re.compile(r"[:|?*]|[. ](?:/|$)").search
# Some programs turn full-width signs into these. Those of the line above are usual in Chinese.
_UNSAFE_ON_WINDOWS = re.compile(
    rf'[<>"]|{_SECOND_NAME}'
    r"|/(?:con|prn|aux|nul|com[0-9]|lpt[0-9]|conin\$|conout\$) *+(?:[./:]|$)"
).search
_HAS_VARIABLE = re.compile(r"%[A-Za-z_][^%/]*+%").search
# These shares hold a whole drive, or no files.
_SYSTEM_SHARE = re.compile(r"/(?:(?:[a-z]|admin|ipc)\$|pipe|mailslot)(?:/|$)").match
# Through these, macOS reaches any file by a second name.
_MACOS_ALIASES = ("/system/volumes/", "/.vol/", "/.file/", "/.nofollow/", "/.resolve/")
# What a server may take for a home folder, a variable, a drive, a URL, an option or a pathspec.
_LEAVES_ROOT = re.compile(
    rf"""^[\s"'\ufeff]*+(?:[~$:-]|[a-z]:|file:|[a-z][a-z0-9+.-]*+:/)|{_SECOND_NAME}"""
).search


def file_uri(given: object) -> str | None:
    """Returns the POSIX path of a `file:///` URI. A plain absolute path stands for itself."""
    found = paths.path(_from_uri(given) or given)
    return None if found and _DRIVE(loosely(found)) else found


def windows_path(given: object) -> str | None:
    """Returns a path such as "D:/Work/a.txt" or "//server/share/a.txt"."""
    if not isinstance(given, str) or len(given) > limits.OBJECT_TEXT:
        return None
    in_uri = _from_uri(given)
    text = in_uri[1:] if in_uri and _DRIVE(in_uri) else given
    if not (parts := _WINDOWS(text.replace("\\", "/"))) or not (rest := paths.path(parts["rest"])):
        return None
    loose = loosely(rest).removesuffix("/**")
    is_illegal = _ILLEGAL_ON_WINDOWS(unquote(rest).removesuffix("/**"))
    if is_illegal or _UNSAFE_ON_WINDOWS(loose) or _HAS_VARIABLE(rest):
        return None
    if parts["drive"]:
        return parts["drive"].upper() + rest
    return None if _SYSTEM_SHARE(loose) else f"//{parts['server'].lower()}{rest}"


def macos_path(given: object) -> str | None:
    """Returns an absolute path with its accents composed, since macOS ignores the difference."""
    found = paths.path(given)
    if found is None or folded_path(found).startswith(_MACOS_ALIASES):
        return None
    return normalize("NFC", found)


def relative_path(given: object) -> str | None:
    """Returns a path from the server's own root, such as "Projects/Garden". The root is "."."""
    if given in (".", "./"):
        return "."
    if not isinstance(given, str) or len(given) > limits.OBJECT_TEXT:
        return None
    text = given.removeprefix("./")
    if not text or not (found := paths.path(f"/{text}")) or paths.is_json(text := found[1:]):
        return None
    is_unsafe = _LEAVES_ROOT(loosely(text)) or _HAS_VARIABLE(text)
    return None if is_unsafe or not text else text


def pattern_reader(read: Callable[[object], str | None], forms: str) -> Callable[[str], str]:
    """Returns the reader of a type's patterns, given that of its values. `forms` lists them."""

    def pattern(text: str) -> str:
        if text == ANY or (found := read(text)) == "**":
            return ANY
        if found and ANY not in found.removesuffix("/**"):
            # A forgotten "**" must not pass for the grant of one file.
            if not text.endswith(("/", "\\")) or found.endswith("/") or found == ".":
                return found
            meant = quoted(found + "/**")
            raise Malformed(f"{quoted(text)} cannot be granted as it is; did you mean {meant}?")
        raise Malformed(
            f"{quoted(text)} is not {forms} or *",
            plain=f"{quoted(text)} is not one path of this kind, or a folder followed by /**",
        )

    return pattern


def patterns_over_windows_path(canonical: str) -> list[str]:
    """Only a grant that names its server opens a share, since that may be this very machine."""
    found = paths.patterns_over_path(canonical)
    is_share = canonical.startswith("//")
    return [one for one in found if one not in ("//**", "/**", ANY)] if is_share else found


def patterns_over_relative_path(canonical: str) -> list[str]:
    if canonical in (".", "./**"):
        return [".", ANY] if canonical == "." else [ANY]
    return paths.patterns_over_path(canonical)


def _from_uri(given: object) -> str | None:
    is_short = isinstance(given, str) and len(given) <= limits.OBJECT_TEXT
    parts = _URI.fullmatch(str(given)) if is_short else None
    try:
        return unquote(parts[1], errors="strict") if parts else None
    except UnicodeError:
        return None
