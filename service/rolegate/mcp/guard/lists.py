"""Works out which tools, prompts and resources a caller may use, and in which workspaces."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar, get_args

from rolegate.client import InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.common.semaphores import Semaphores
from rolegate.common.uri_templates import entry_for
from rolegate.mcp._failures import is_permitted
from rolegate.mcp._time_shares import wait_for_turn
from rolegate.mcp._tokens import candidate_workspaces
from rolegate.mcp.guard.drift import CatalogEntries, Drift, catalog_entries, schema_of
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.guard.requesters import Requester
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse as Listed

Section = Literal["tools", "prompts", "resources"]
# Maps each entry's name to the workspaces that its `activeConnection` may name, if it has one.
Entries = Mapping[str, tuple[str, ...]]
_T = TypeVar("_T")


class ListMethod(NamedTuple):
    section: Section  # in the catalog
    key: str  # the result's key that holds the entries
    name: str  # the entry's key that holds its name


LISTS = {
    "tools/list": ListMethod("tools", "tools", "name"),
    "prompts/list": ListMethod("prompts", "prompts", "name"),
    "resources/list": ListMethod("resources", "resources", "uri"),
    "resources/templates/list": ListMethod("resources", "resourceTemplates", "uriTemplate"),
}
# The guard supplies these itself.
OWN_TOOLS = WHO_AM_I, SWITCH = "whoAmI", "setActiveConnection"
# This key is set in a page's `_meta` if entries were left out. It lists those that are hidden only
# because they do not match the catalog, for `rolegate scan` to report.
WITHHELD = "rolegate/withheld"
# `rolegate scan` sets this variable for a server that it starts. On stdio, the guard then leaves
# the lists unfiltered and refuses every call.
SCANNING = "ROLEGATE_SCANNING"
_CHECKS_AT_ONCE = 200
# A user may have thousands of workspaces, and other callers' requests must not queue behind them.
_LISTS_AT_ONCE = 16
_BATCHES = Semaphores()  # for each loop and user, since a client has room for only so many checks


async def list_allowed(client: PolicyClient, requester: Requester) -> Listed:
    if not requester.workspace:
        return Listed()
    return await client.list_tools(requester.caller, requester.workspace)


def names(listed: Listed, section: Section) -> set[str]:
    return {entry.name for entry in getattr(listed, section)}


def unfiltered(requester: Requester, listed: Listed) -> bool:
    """Returns whether this is a dry run that would run any call, and so lists everything."""
    return requester.audit_only and bool(requester.workspace) and not listed.HasField("refusal")


async def readable(
    client: PolicyClient, requester: Requester, listed: Listed, uris: Iterable[str]
) -> set[str]:
    """Returns the URIs that the caller may read. It asks the service about template matches."""
    if unfiltered(requester, listed):
        return set(uris)
    entries = names(listed, "resources")
    exact = {entry for entry in entries if "{" not in entry}
    wanted = set(uris)
    found = wanted & exact
    stems = tuple(entry.partition("{")[0] for entry in entries - exact)
    unsure = [uri for uri in wanted - found if uri.startswith(stems)]

    async def may_read(uri: str) -> bool:
        caller, workspace = requester.caller, requester.workspace
        try:
            decision = await client.check(caller, workspace, uri, {}, kind="resource", probe=True)
        except InvalidRequest:
            return False
        return is_permitted(decision)

    answers = in_batches(may_read, unsure, _CHECKS_AT_ONCE, listed.user)
    return found | {uri async for uri, ok in answers if ok}


async def in_batches(
    ask: Callable[[str], Awaitable[_T]], items: Sequence[str], size: int, user: str
) -> AsyncIterator[tuple[str, _T]]:
    """Yields each item with the result of `ask`, running at most `size` of a user's at once."""
    for start in range(0, len(items), size):
        batch = items[start : start + size]
        async with _BATCHES.of((asyncio.get_running_loop(), user)):
            await wait_for_turn()
            answers = await asyncio.gather(*map(ask, batch))
        for pair in zip(batch, answers, strict=True):
            yield pair


@dataclass(frozen=True, slots=True)
class AllowedLists:
    """Everything that one caller may use."""

    requester: Requester
    user: str
    listed: Listed  # the service's answer for the requester's workspace
    workspaces: tuple[str, ...]  # those that are open to the caller, if the lists offer a choice
    entries: Mapping[Section, Entries]
    catalog: CatalogEntries
    unfiltered_sections: Sequence[Section] = ()  # set only in a dry run

    @property
    def is_empty(self) -> bool:
        """Whether the caller may use nothing on this server, as is usual for a non-member."""
        named = (name for entries in self.entries.values() for name in entries)
        return not self.unfiltered_sections and set(named) <= set(OWN_TOOLS)

    def shows(self, section: Section, name: str) -> bool:
        if section == "resources":
            name = entry_for(name, self.entries[section]) or name
        return section in self.unfiltered_sections or name in self.entries[section]

    def workspaces_for(self, section: Section, name: str) -> tuple[str, ...]:
        """Returns the workspaces in which the caller may use this entry."""
        if section in self.unfiltered_sections:
            return self.workspaces
        return self.entries[section].get(name, ())

    @property
    def must_name_workspace(self) -> bool:
        """Whether the lists mark `activeConnection` as required."""
        return self.requester.lists_every_workspace and not self.requester.workspace

    def fingerprint(self, section: Section) -> int:
        """Returns a hash that changes whenever the caller's list for this section does."""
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
    whole = get_args(Section) if unfiltered(requester, listed) else ()
    return AllowedLists(requester, listed.user, listed, (), entries, catalog_entries(listed), whole)


async def _in_every_workspace(client: PolicyClient, requester: Requester) -> AllowedLists:
    me = await client.who_am_i(requester.caller)
    only = requester.state.workspaces.only(candidate_workspaces(me))
    requester = replace(requester, workspace=only)
    workspaces = tuple(each.workspace for each in me.memberships if not each.suspended)
    # A dry run lists everything unless the caller is refused, which only this answer tells.
    listed = await list_allowed(client, requester) if requester.audit_only else Listed()
    workspaces_for: dict[Section, dict[str, list[str]]] = {"tools": {}, "prompts": {}}
    catalog: CatalogEntries = {}
    list_tools = partial(client.list_tools, requester.caller)
    async for workspace, there in in_batches(list_tools, workspaces, _LISTS_AT_ONCE, me.user):
        if workspace == requester.workspace:
            listed = there
        catalog |= catalog_entries(there)
        for section, found in workspaces_for.items():
            for name in names(there, section):
                found.setdefault(name, []).append(workspace)
    entries: dict[Section, Entries] = {
        section: {name: tuple(where) for name, where in found.items()}
        for section, found in workspaces_for.items()
    }
    # A resource has no arguments to name a workspace in, so only the current workspace counts.
    entries["resources"] = dict.fromkeys(names(listed, "resources"), ())
    whole: list[Section] = ["resources"] if unfiltered(requester, listed) else []
    shut_out = me.memberships or me.HasField("refusal") or listed.HasField("refusal")
    if requester.audit_only and (workspaces or not shut_out):
        whole += workspaces_for
    return AllowedLists(requester, me.user, listed, workspaces, entries, catalog, whole)


async def filter_page(
    client: PolicyClient, drift: Drift, method: str, page: Json, allowed: AllowedLists
) -> Json:
    """Removes the entries that the caller may not use, or that do not match the catalog."""
    section, key, name = LISTS[method]
    if key == "resources":
        uris = (entry[name] for entry in page[key])
        kept = await readable(client, allowed.requester, allowed.listed, uris)
    else:
        kept = {entry[name] for entry in page[key] if allowed.shows(section, entry[name])}
    shown, changed = list[Json](), list[Json]()
    for entry in (entry for entry in page[key] if entry[name] in kept):
        bound = allowed.catalog.get((section, entry[name]))
        unfit = bound and drift.refusal(bound, schema_of(entry))
        (changed if unfit and not allowed.requester.audit_only else shown).append(entry)
    if len(shown) < len(page[key]):
        page = page | {"_meta": {**page.get("_meta", {}), WITHHELD: changed}}
    return page | {key: shown}
