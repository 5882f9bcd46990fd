"""Matches the URIs of resources to the catalog's URI templates."""

import re
from collections.abc import Callable, Collection
from urllib.parse import unquote

from rolegate.common.text import loosely
from rolegate.model import limits, paths
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted

# {name} matches one segment, and {+name} matches a path of several.
TEMPLATE_VARIABLE = re.compile(r"\{\+?([A-Za-z_][A-Za-z0-9_]*)\}")


class Templates:
    def __init__(self, templates: Collection[str], withheld: Collection[str]) -> None:
        """A URI that could fit one of `withheld` matches nothing."""
        self._shapes = [
            (uri, _shape(uri, str, "[^/?#]+", "[^?#]+"), _wide_shape(uri)) for uri in templates
        ]
        self._withheld = [*map(_wide_shape, withheld)]

    def match(self, uri: str) -> tuple[str, dict[str, str]] | None:
        """Returns the template that fits a URI, and the values of its variables.

        Returns None if a server could read the URI as fitting another template too.
        """
        if len(uri) > limits.URI or uri != uri.strip():
            return None
        loose = loosely(uri)
        fits = [(name, exact) for name, exact, wide in self._shapes if wide.fullmatch(loose)]
        if len(fits) != 1 or not loose.isprintable():
            return None
        if any(wide.fullmatch(loose) for wide in self._withheld):
            return None
        template, exact = fits[0]
        if not (match := exact.fullmatch(uri)):
            return None
        values = {}
        for name, written in match.groupdict().items():
            is_path = f"{{+{name}}}" in template
            value = _path(uri[: match.start(name)], written) if is_path else _segment(written)
            if value is None:
                return None
            values[name] = value
        return template, values


def check_uri(uri: str) -> None:
    """Raises Malformed unless a catalog can name this URI or template."""
    if not uri or len(uri) > limits.URI or not uri.isprintable():
        raise Malformed(f"a resource's URI is 1 to {limits.URI:,} printable characters")
    variables = TEMPLATE_VARIABLE.findall(uri)
    crowded = any(len(TEMPLATE_VARIABLE.findall(part)) > 1 for part in re.split("[/?#]", uri))
    unread = re.search("[{}]", TEMPLATE_VARIABLE.sub("", uri))
    if unread or crowded or len(set(variables)) < len(variables):
        raise Malformed(
            f"{quoted(uri)} is not a simple template: "
            "use each {variable} only once, and at most one in each path segment"
        )
    if "{" in uri.partition("{+")[2]:
        raise Malformed(f"{quoted(uri)} has a variable after its {{+path}}, which must be the last")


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
            for index, part in enumerate(TEMPLATE_VARIABLE.split(template))
        )
    )


def _wide_shape(template: str) -> re.Pattern[str]:
    """Returns a pattern for every URI that a lenient server might match to the template."""
    return _shape(template, loosely, "[^/]+", ".+")
