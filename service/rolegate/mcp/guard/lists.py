"""Cuts a server's lists down to what the caller may use."""

import asyncio
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, get_args

from mcp.server.context import CallNext

from rolegate.client import InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._tokens import candidate_workspaces
from rolegate.mcp.guard.protocol import Context, Json, from_server
from rolegate.mcp.guard.requesters import Requester
from rolegate.mcp.guard.shapes import Schema, schema_of_arguments
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse, Tool

Section = Literal["tools", "prompts", "resources"]
# Each entry's name, and the workspaces to offer with it. There may be none to offer.
Entries = Mapping[str, tuple[str, ...]]
_T = TypeVar("_T")

# For each list method: the catalog's section, the result's key, and the key that names an entry.
LISTS: dict[str, tuple[Section, str, str]] = {
    "tools/list": ("tools", "tools", "name"),
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}
# The guard supplies these itself.
OWN_TOOLS = WHO_AM_I, SWITCH = "whoAmI", "setActiveConnection"
# In a page's `_meta`, if entries were left out. It holds those that are hidden only because they
# do not fit the catalog. `rolegate scan` reads it.
WITHHELD = "rolegate/withheld"
# `rolegate scan` sets this variable for a server that it starts. On stdio, the guard then passes
# the lists on whole, and refuses every call.
SCANNING = "ROLEGATE_SCANNING"
_MOST_PAGES = 1000
_CHECKS_AT_ONCE = 200
# A user may have thousands of workspaces, and other callers' requests must not queue behind them.
_LISTS_AT_ONCE = 16
_FASTMCP_PATH = re.compile(r"\{(\w+)\*\}")


async def list_allowed(client: PolicyClient, requester: Requester) -> ListAllowedToolsResponse:
    if not requester.workspace:
        return ListAllowedToolsResponse()
    return await client.list_tools(requester.caller, requester.workspace)


def names(listed: ListAllowedToolsResponse, section: Section) -> frozenset[str]:
    return frozenset(entry.name for entry in getattr(listed, section))


def unfiltered(requester: Requester, listed: ListAllowedToolsResponse) -> bool:
    """A dry run shows everything, wherever it would run a call."""
    return requester.audit_only and bool(requester.workspace) and not listed.HasField("refusal")


def catalog_spelling(template: str) -> str:
    """FastMCP writes {path*} for {+path}."""
    return _FASTMCP_PATH.sub(r"{+\1}", template)


async def readable(
    client: PolicyClient,
    requester: Requester,
    listed: ListAllowedToolsResponse,
    uris: Iterable[str],
) -> frozenset[str]:
    """Which of these URIs the caller may read. Only the service matches templates."""
    if unfiltered(requester, listed):
        return frozenset(uris)
    entries = names(listed, "resources")
    exact = {entry for entry in entries if "{" not in entry}
    wanted = set(uris)
    found = wanted & exact
    stems = tuple(entry.partition("{")[0] for entry in entries - exact)
    unsure = [uri for uri in wanted - found if uri.startswith(stems)]
    for start in range(0, len(unsure), _CHECKS_AT_ONCE):
        found.update(await _readable(client, requester, unsure[start : start + _CHECKS_AT_ONCE]))
    return frozenset(found)


async def _readable(client: PolicyClient, requester: Requester, uris: Sequence[str]) -> list[str]:
    checks = (
        client.check(requester.caller, requester.workspace, uri, {}, kind="resource", probe=True)
        for uri in uris
    )
    found = []
    for uri, answer in zip(
        uris, await asyncio.gather(*checks, return_exceptions=True), strict=True
    ):
        if not isinstance(answer, BaseException):
            found += [uri] if answer.allowed else []
        elif not isinstance(answer, InvalidRequest):
            raise answer
    return found


async def served(ctx: Context, call_next: CallNext, method: str) -> dict[str, Schema]:
    """All the server's tools or prompts, with their schemas."""
    params = {key: value for key, value in (ctx.params or {}).items() if key == "_meta"}
    schemas: dict[str, Schema] = {}
    for _ in range(_MOST_PAGES):
        page = await from_server(replace(ctx, method=method, params=params), call_next)
        schemas |= {entry["name"]: schema_of(entry) for entry in page[LISTS[method][1]]}
        if page.get("nextCursor") is None:
            break
        params = params | {"cursor": page["nextCursor"]}
    return schemas


def schema_of(entry: Json) -> Schema:
    """Of a tool or a prompt in a list."""
    schema: Schema | None = entry.get("inputSchema")
    return schema_of_arguments(entry.get("arguments") or ()) if schema is None else schema


async def filter_models(
    client: PolicyClient, requester: Requester, entries: Sequence[_T], section: Section, key: str
) -> Sequence[_T]:
    """For a list that a handler asks of its own server. `key` is the attribute that names each."""
    listed = await list_allowed(client, requester)
    if unfiltered(requester, listed):
        return entries
    if key == "uri":
        kept = await readable(client, requester, listed, (str(getattr(e, key)) for e in entries))
    else:
        kept = names(listed, section)
    spelled = catalog_spelling if key == "uri_template" else str
    return [entry for entry in entries if spelled(getattr(entry, key)) in kept]


@dataclass(frozen=True, slots=True)
class AllowedLists:
    requester: Requester
    user: str
    listed: ListAllowedToolsResponse  # in the actor's workspace
    workspaces: tuple[str, ...]  # all that the caller can reach, where the lists show them
    entries: Mapping[Section, Entries]
    catalog_entries: Mapping[tuple[Section, str], Tool]  # the catalog's entries for those
    unfiltered_sections: Collection[Section] = ()  # the sections that a dry run shows unfiltered

    @property
    def is_empty(self) -> bool:
        """Whether the caller may use nothing of the server, as is usual for a non-member."""
        named = (name for entries in self.entries.values() for name in entries)
        return not self.unfiltered_sections and set(named) <= set(OWN_TOOLS)

    def shows(self, section: Section, name: str) -> bool:
        name = catalog_spelling(name) if section == "resources" else name
        return section in self.unfiltered_sections or name in self.entries[section]

    def workspaces_for(self, section: Section, name: str) -> tuple[str, ...]:
        """The workspaces to offer with an entry."""
        return (
            self.workspaces
            if section in self.unfiltered_sections
            else self.entries[section].get(name, ())
        )

    @property
    def must_name_workspace(self) -> bool:
        """Whether the lists mark `activeConnection` as required."""
        return self.requester.lists_every_workspace and not self.requester.workspace

    def fingerprint(self, section: Section) -> int:
        """It changes when that list does."""
        if section in self.unfiltered_sections:
            return hash((self.must_name_workspace, self.workspaces))
        entries = self.entries[section]
        required = self.must_name_workspace and any(entries.values())
        own_tools = self.workspaces if section == "tools" else ()
        return hash((frozenset(entries.items()), required, own_tools))


async def allowed_lists(client: PolicyClient, requester: Requester) -> AllowedLists:
    if requester.lists_every_workspace:
        return await _in_every_workspace(client, requester)
    listed = await list_allowed(client, requester)
    entries = {section: dict.fromkeys(names(listed, section), ()) for section in get_args(Section)}
    unfiltered_sections = get_args(Section) if unfiltered(requester, listed) else ()
    return AllowedLists(
        requester, listed.user, listed, (), entries, _catalog_entries(listed), unfiltered_sections
    )


async def _in_every_workspace(client: PolicyClient, requester: Requester) -> AllowedLists:
    me = await client.who_am_i(requester.caller)
    requester = replace(
        requester, workspace=requester.state.workspaces.only(candidate_workspaces(me))
    )
    workspaces = tuple(membership.workspace for membership in me.memberships)
    listed = ListAllowedToolsResponse()
    workspaces_for: dict[Section, dict[str, list[str]]] = {"tools": {}, "prompts": {}}
    catalog_entries: dict[tuple[Section, str], Tool] = {}
    for start in range(0, len(workspaces), _LISTS_AT_ONCE):
        some = workspaces[start : start + _LISTS_AT_ONCE]
        answers = await asyncio.gather(
            *(client.list_tools(requester.caller, each) for each in some)
        )
        for workspace, there in zip(some, answers, strict=True):
            if workspace == requester.workspace:
                listed = there
            catalog_entries |= _catalog_entries(there)
            for section, found in workspaces_for.items():
                for name in names(there, section):
                    found.setdefault(name, []).append(workspace)
    entries: dict[Section, Entries] = {
        section: {name: tuple(where) for name, where in found.items()}
        for section, found in workspaces_for.items()
    }
    # A resource has no arguments, and so can be read only where no workspace has to be named.
    entries["resources"] = dict.fromkeys(names(listed, "resources"), ())
    unfiltered_sections: list[Section] = ["resources"] if unfiltered(requester, listed) else []
    if requester.audit_only and (workspaces or not me.HasField("refusal")):
        unfiltered_sections += workspaces_for
    return AllowedLists(
        requester, me.user, listed, workspaces, entries, catalog_entries, unfiltered_sections
    )


def _catalog_entries(listed: ListAllowedToolsResponse) -> dict[tuple[Section, str], Tool]:
    sections: tuple[Section, ...] = ("tools", "prompts")
    return {(section, e.name): e for section in sections for e in getattr(listed, section)}
