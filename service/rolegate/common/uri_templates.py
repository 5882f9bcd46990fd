"""The syntax of resources' URI templates (RFC 6570), for the service and the front ends."""

import re
from collections.abc import Collection
from urllib.parse import unquote, unquote_plus

# {name} matches one segment, and {+name} matches a path of several.
VARIABLE = re.compile(r"\{\+?([A-Za-z_][A-Za-z0-9_]*)\}")
_QUERY = re.compile(r"\{\?([^{}]+)\}\Z")
_FASTMCP_PATH = re.compile(r"\{(\w+)\*\}")


def split_query(template: str) -> tuple[str, list[str]]:
    """Splits off an ending such as `{?sort,tags*}`, and returns its parameters as written."""
    if ending := _QUERY.search(template):
        return template[: ending.start()], ending[1].split(",")
    return template, []


def parameters_of(template: str) -> list[str]:
    """Returns the names that a template's query may give."""
    return [written.removesuffix("*") for written in split_query(template)[1]]


def variables_of(template: str) -> list[str]:
    """Returns all of a template's arguments. A plain URI has none."""
    return [*VARIABLE.findall(template), *parameters_of(template)]


def entry_for(template: str, entries: Collection[str]) -> str | None:
    """Returns the catalog's name for a server's template, if it is among `entries`.

    The catalog writes FastMCP's `{path*}` as `{+path}`, and may leave out some or all of a query.
    """
    if (template := _FASTMCP_PATH.sub(r"{+\1}", template)) in entries:
        return template
    stem = split_query(template)[0]
    if stem in entries:
        return stem
    return min((entry for entry in entries if entry.startswith(stem + "{?")), default=None)


def readings_of(written: str) -> list[str]:
    """Decodes a value of a query in each way that servers do. Some split it at its commas."""
    parts = dict.fromkeys((written, *written.split(",")))
    return [*dict.fromkeys(decode(part) for part in parts for decode in (unquote, unquote_plus))]
