"""What a caller is shown: the entries that they may use, and in which workspaces."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from rolegate.client.interface import PolicyClient
from rolegate.mcp._tokens import workspaces_meant
from rolegate.mcp.guard.actors import Actor
from rolegate.mcp.guard.lists import OWN_TOOLS, Section, allowed, as_catalogued, names, unfiltered
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse, Tool

# A user may have thousands of workspaces, and other callers' requests must not queue behind them.
_LISTS_AT_ONCE = 16

# Each entry's name, and the workspaces to offer with it. There may be none to offer.
Entries = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class View:
    actor: Actor
    user: str
    listed: ListAllowedToolsResponse  # in the actor's workspace
    workspaces: tuple[str, ...]  # all that the caller can reach, where the lists show them
    entries: Mapping[Section, Entries]
    catalogued: Mapping[tuple[Section, str], Tool]  # the catalog's entries for those
    whole: Collection[Section] = ()  # the sections that a dry run shows unfiltered

    @property
    def is_empty(self) -> bool:
        """Whether the caller may use nothing of the server, as is usual for a non-member."""
        named = (name for entries in self.entries.values() for name in entries)
        return not self.whole and set(named) <= set(OWN_TOOLS)

    def shows(self, section: Section, name: str) -> bool:
        name = as_catalogued(name) if section == "resources" else name
        return section in self.whole or name in self.entries[section]

    def places(self, section: Section, name: str) -> tuple[str, ...]:
        """The workspaces to offer with an entry."""
        return self.workspaces if section in self.whole else self.entries[section].get(name, ())

    @property
    def must_name(self) -> bool:
        """Whether the lists mark `activeConnection` as required."""
        return self.actor.lists_every_workspace and not self.actor.workspace

    def fingerprint(self, section: Section) -> int:
        """It changes when that list does."""
        if section in self.whole:
            return hash((self.must_name, self.workspaces))
        entries = self.entries[section]
        required = self.must_name and any(entries.values())
        own_tools = self.workspaces if section == "tools" else ()
        return hash((frozenset(entries.items()), required, own_tools))


async def view_of(client: PolicyClient, actor: Actor) -> View:
    if actor.lists_every_workspace:
        return await _in_every_workspace(client, actor)
    listed = await allowed(client, actor)
    entries = {section: dict.fromkeys(names(listed, section), ()) for section in get_args(Section)}
    whole = get_args(Section) if unfiltered(actor, listed) else ()
    return View(actor, listed.user, listed, (), entries, _catalogued(listed), whole)


async def _in_every_workspace(client: PolicyClient, actor: Actor) -> View:
    me = await client.who_am_i(actor.caller)
    actor = replace(actor, workspace=actor.state.workspaces.only(workspaces_meant(me)))
    workspaces = tuple(membership.workspace for membership in me.memberships)
    listed = ListAllowedToolsResponse()
    places: dict[Section, dict[str, list[str]]] = {"tools": {}, "prompts": {}}
    catalogued: dict[tuple[Section, str], Tool] = {}
    for start in range(0, len(workspaces), _LISTS_AT_ONCE):
        some = workspaces[start : start + _LISTS_AT_ONCE]
        answers = await asyncio.gather(*(client.list_tools(actor.caller, each) for each in some))
        for workspace, there in zip(some, answers, strict=True):
            if workspace == actor.workspace:
                listed = there
            catalogued |= _catalogued(there)
            for section, found in places.items():
                for name in names(there, section):
                    found.setdefault(name, []).append(workspace)
    entries: dict[Section, Entries] = {
        section: {name: tuple(where) for name, where in found.items()}
        for section, found in places.items()
    }
    # A resource has no arguments, and so can be read only where no workspace has to be named.
    entries["resources"] = dict.fromkeys(names(listed, "resources"), ())
    whole: list[Section] = ["resources"] if unfiltered(actor, listed) else []
    if actor.audit_only and (workspaces or not me.HasField("refusal")):
        whole += places
    return View(actor, me.user, listed, workspaces, entries, catalogued, whole)


def _catalogued(listed: ListAllowedToolsResponse) -> dict[tuple[Section, str], Tool]:
    sections: tuple[Section, ...] = ("tools", "prompts")
    return {(section, e.name): e for section in sections for e in getattr(listed, section)}
