"""Reads paths and names. Both have segments, and a grant can cover everything below one.

Nothing is resolved. A value that some server could resolve to another place is rejected.
"""

import json
import re
from decimal import Decimal

from rolegate.common.selectors import EXACT_IN_JSON, as_float
from rolegate.common.text import loosely
from rolegate.model import limits
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, quoted

_SEGMENT = r"\.?+[A-Za-z0-9_@+-][A-Za-z0-9_.@+-]*+"
# Most values are this plain, and so need no closer look.
_PLAIN_PATH = re.compile(f"(?:/{_SEGMENT})++").fullmatch
_PLAIN_NAME = re.compile(f"{_SEGMENT}(?:/{_SEGMENT})*+").fullmatch
_FORBIDDEN = re.compile(r"[\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]").search
# Servers trim spaces and quotes, and cut at ";", "?" or "#", which turns '.. ' or '..;' into '..'.
_GOES_NOWHERE_OR_UP = re.compile(
    r"""[\s"'\ufeff]*+(?:\.[.\s"'\ufeff]*+(?:[;?#].*)?)?""", re.DOTALL
).fullmatch
# Servers expand variables, as GitPython does, which can turn ".$EMPTY." or "..$PWD" into "..".
_VARIABLE = re.compile(r"\$(?:\w++|\{[^$}]*+\})", re.ASCII)
# A shell expands "{..,a}" and "{.,a}." to "..".
_DOTS_IN_BRACES = re.compile(r"(?:^|[/{},])\.++(?:$|[/{},])").search
_NAME_START = re.compile(r"^(?:[a-z][a-z0-9+.-]*+:/)?/")  # as in s3://bucket or /aws/lambda
_LONGEST_LOOSE = 3 * limits.OBJECT_TEXT  # Korean triples when it is decomposed, a few signs more
_LIKE_JSON = re.compile(r'\s*+(?:[\[{"]|null)').match


def path(given: object) -> str | None:
    """Returns an absolute path without a trailing slash, or None if it is not a safe one."""
    if not isinstance(given, str) or len(given) > limits.OBJECT_TEXT:
        return None
    if _PLAIN_PATH(given) or given == "/":
        return given
    text = given.removesuffix("/")
    return text if text.startswith("/") and _goes_only_down(text[1:]) else None


def name(given: object) -> str | None:
    if isinstance(given, str):
        if len(given) > limits.OBJECT_TEXT or is_json(given):
            return None
        return given if _PLAIN_NAME(given) or _goes_only_down(_NAME_START.sub("", given)) else None
    if isinstance(given, bool):
        return "true" if given else "false"
    if isinstance(given, Decimal):
        given = as_float(given)
    if not isinstance(given, int | float):
        return None
    return str(int(given)) if abs(given) < EXACT_IN_JSON and given == int(given) else None


def path_pattern(text: str) -> str:
    folder = text.removesuffix("/**")
    if text in (ANY, "/**") or (ANY not in folder and path(folder) == folder and text != "//**"):
        return text
    meant = text.rstrip("/*") + "/**"
    if text.endswith(("/", ANY)) and ANY not in meant[:-2] and path(meant) == meant:
        raise Malformed(f"{quoted(text)} cannot be granted as it is; did you mean {quoted(meant)}?")
    raise Malformed(
        f"{quoted(text)} is not an absolute path, /FOLDER/** or *",
        plain=f"{quoted(text)} is not a whole path, as in /docs/plan.txt or /docs/**",
    )


def name_pattern(text: str) -> str:
    parent = text.removesuffix("/*")
    if text == ANY or (ANY not in parent and name(parent) == parent):
        return text
    raise Malformed(
        f"{quoted(text)} is not a name, PARENT/* or *",
        plain=f"{quoted(text)} is neither one name nor all below one, as in team/*",
    )


def patterns_over_path(canonical: str) -> list[str]:
    return _patterns(canonical, canonical.removesuffix("/") + "/", "/**")


def patterns_over_name(canonical: str) -> list[str]:
    return _patterns(canonical, canonical, "/*")


def is_json(text: str) -> bool:
    """Detects text that the MCP SDKs would parse after the check, such as '["a"]' or 'null'."""
    if not _LIKE_JSON(text):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return not isinstance(error, json.JSONDecodeError)
    return True


def _patterns(canonical: str, text: str, wildcard: str) -> list[str]:
    """Returns the patterns that cover a value. For "/a/b" they include "/a/**", "/**" and "*"."""
    found, text = [canonical], text[: limits.NAME]  # no pattern is longer
    while "/" in text:
        text = text.rpartition("/")[0]
        found.append(text + wildcard)
    found.append(ANY)
    return found


def _goes_only_down(relative: str) -> bool:
    loose = loosely(relative)
    if len(loose) > _LONGEST_LOOSE:
        return False
    if "$" in loose and ".." in loosely(_VARIABLE.sub("", loose)):
        return False
    if "{" in loose and "," in loose and _DOTS_IN_BRACES(loose):
        return False
    return not (_FORBIDDEN(loose) or any(map(_GOES_NOWHERE_OR_UP, loose.split("/"))))
