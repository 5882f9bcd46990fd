"""Matches the URIs of resources to the catalog's URI templates."""

import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote

from rolegate.common.text import loosely
from rolegate.common.uri_templates import VARIABLE, readings_of, split_query, variables_of
from rolegate.model import limits, paths
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted

_PARAMETER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*\*?").fullmatch
# A server that decodes a URI before it parses it would find another parameter, or another path.
_ESCAPES_ITS_VALUE = re.compile(r"[&;][^&;=]*=|[/\\]\.\.(?:[/\\]|\Z)").search


class Templates:
    def __init__(self, templates: Collection[str], withheld: Collection[str]) -> None:
        """A URI that could fit one of `withheld` matches nothing."""
        self._shapes = [
            (uri, _shape(split_query(uri)[0], str, "[^/?#]+", "[^?#]+"), _wide_shape(uri))
            for uri in templates
        ]
        self._withheld = [*map(_wide_shape, withheld)]

    def match(self, uri: str) -> tuple[str, dict[str, Any]] | None:
        """Returns the template that fits a URI, and the values of its variables.

        Returns None if a server could read the URI as fitting another template too.
        """
        if len(uri) > limits.URI or uri != uri.strip():
            return None
        if not (found := self._only_fit(uri)):
            return None
        template, exact = found
        values: dict[str, Any] | None = {}
        if (parameters := split_query(template)[1]) and "?" in uri:
            uri, _, query = uri.partition("?")
            # A server may ignore the query, so the rest must not belong to another entry.
            values = _query(query, parameters) if self._only_fit(uri) == found else None
        if values is None or not (match := exact.fullmatch(uri)):
            return None
        for name, written in match.groupdict().items():
            is_path = f"{{+{name}}}" in template
            value = _path(uri[: match.start(name)], written) if is_path else _segment(written)
            if value is None:
                return None
            values[name] = value
        return template, values

    def _only_fit(self, uri: str) -> tuple[str, re.Pattern[str]] | None:
        """Returns the one template that a lenient server could match, with its exact pattern."""
        loose = loosely(uri)
        fits = [(name, exact) for name, exact, wide in self._shapes if wide.fullmatch(loose)]
        if len(fits) != 1 or not loose.isprintable():
            return None
        return None if any(wide.fullmatch(loose) for wide in self._withheld) else fits[0]


def check_uri(uri: str) -> None:
    """Raises Malformed unless a catalog can name this URI or template."""
    if not uri or len(uri) > limits.URI or not uri.isprintable():
        raise Malformed(f"a resource's URI is 1 to {limits.URI:,} printable characters")
    stem, parameters = split_query(uri)
    variables = VARIABLE.findall(stem)
    crowded = any(len(VARIABLE.findall(part)) > 1 for part in re.split("[/?#]", stem))
    unread = re.search("[{}]", VARIABLE.sub("", stem))
    if unread or crowded or len(set(variables)) < len(variables):
        raise Malformed(
            f"{quoted(uri)} is not a simple template: "
            "use each {variable} only once, and at most one in each path segment; "
            "a query, as in {?sort,limit}, comes last"
        )
    if "{" in stem.partition("{+")[2]:
        raise Malformed(f"{quoted(uri)} has a variable after its {{+path}}, which must be the last")
    if parameters and (re.search("[?#]", stem) or not all(map(_PARAMETER, parameters))):
        raise Malformed(f"{quoted(uri)} needs a single query, written as in {{?sort,tags*}}")
    # Servers may ignore the case of a parameter's name, and FastMCP reads "-" as "_".
    names = [name.lower().replace("-", "_") for name in variables_of(uri)]
    if parameters and len(set(names)) < len(names):
        raise Malformed(f"{quoted(uri)} has a query that names a variable again")


def _query(query: str, parameters: Collection[str]) -> dict[str, str | list[str]] | None:
    """Decodes a query. Returns None unless it gives only these parameters, and each just once.

    A parameter written as `name*` may repeat, and gives a list. A value that servers read in two
    ways gives a list too, so that a binding of one value refuses it.
    """
    values: dict[str, list[str]] = {}
    for pair in query.split("&") if query else ():
        name, equals, written = pair.partition("=")
        is_new = name in parameters and name not in values and not name.endswith("*")
        if not (equals and (is_new or f"{name}*" in parameters)):
            return None
        if re.search("[/?#]", written) or _ESCAPES_ITS_VALUE(loosely(written)):
            return None
        values.setdefault(name, []).extend(readings_of(written))
    # An empty value may mean the default, or else the root.
    return {
        name: found[0] if name in parameters and len(found) == 1 and found[0] else found
        for name, found in values.items()
    }


def _segment(written: str) -> str | None:
    """Decodes one segment of a URI. Returns None if it could escape, as ".." or "%2F" can."""
    loose = loosely(value := unquote(written))
    return None if loose in (".", "..") or "/" in loose or "\\" in loose else value


def _path(before: str, written: str) -> str | None:
    """Decodes a {+name} value as an absolute path, or returns None.

    The slash before the variable counts as the root, except in "file://", where a host follows.
    """
    if loosely(written).count("/") != written.count("/"):
        return None  # only a server that decodes it would see that slash
    rooted = before.endswith("/") and not before.lower().endswith("file://")
    return paths.path("/" * rooted + unquote(written))


def _shape(
    template: str, spelled: Callable[[str], str], segment: str, path: str
) -> re.Pattern[str]:
    return re.compile(
        "".join(
            f"(?P<{part}>{path if f'{{+{part}}}' in template else segment})"
            if index % 2
            else re.escape(spelled(part))
            for index, part in enumerate(VARIABLE.split(template))
        )
    )


def _wide_shape(template: str) -> re.Pattern[str]:
    """Returns a pattern for every URI that a lenient server might match to the template."""
    stem, parameters = split_query(template)
    shape = _shape(stem, loosely, "[^/]+", ".+")
    return re.compile(shape.pattern + r"(?:\?.*)?") if parameters else shape
