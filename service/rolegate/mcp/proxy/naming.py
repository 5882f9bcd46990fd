"""Implements `--name`, with which one catalog covers several servers, as `SERVER/tool`."""

from collections.abc import MutableSequence
from copy import deepcopy
from typing import Any, TypeVar

from rolegate.client import Caller, Decision
from rolegate.client.interface import PolicyClient
from rolegate.v1 import policy_pb2 as pb

_Entry = TypeVar("_Entry", pb.Tool, pb.HiddenTool)

_NAMING_THE_TOOL = ("unknown_tool", "tool_disabled", "confirmation_required")


def prefix_of(name: str | None) -> str:
    return f"{name}/" if name else ""


class PrefixedClient:
    """A policy client that adds a server's prefix to requests, and strips it from answers."""

    def __init__(self, client: PolicyClient, name: str) -> None:
        self._client = client
        self._prefix = prefix_of(name)
        self.watch = client.watch

    async def check(
        self, caller: Caller, workspace: str, tool: str, *rest: Any, **more: Any
    ) -> Decision:
        decision = await self._client.check(caller, workspace, self._prefix + tool, *rest, **more)
        if decision.refusal:
            self._unprefix(decision.refusal)
        return decision

    async def report_outcome(
        self, caller: Caller, workspace: str, tool: str, *rest: Any, **more: Any
    ) -> None:
        await self._client.report_outcome(caller, workspace, self._prefix + tool, *rest, **more)

    async def list_tools(self, caller: Caller, workspace: str) -> pb.ListAllowedToolsResponse:
        listed = deepcopy(await self._client.list_tools(caller, workspace))
        for entries in (listed.tools, listed.prompts, listed.resources):
            self._keep_prefixed(entries)
        return listed

    async def who_am_i(self, caller: Caller, workspace: str = "") -> pb.WhoAmIResponse:
        me = deepcopy(await self._client.who_am_i(caller, workspace))
        self._keep_prefixed(me.tools)
        self._keep_prefixed(me.hidden_tools)
        for hidden in me.hidden_tools:
            self._unprefix(hidden.refusal)
        return me

    def _unprefix(self, refusal: pb.Refusal) -> None:
        """Strips the prefix from the message, since the model knows the tool without it."""
        if refusal.code in _NAMING_THE_TOOL:
            refusal.message = refusal.message.replace(f'"{self._prefix}', '"', 1)

    def _keep_prefixed(self, entries: MutableSequence[_Entry]) -> None:
        ours = [deepcopy(entry) for entry in entries if entry.name.startswith(self._prefix)]
        for entry in ours:
            entry.name = entry.name.removeprefix(self._prefix)
        del entries[:]
        entries.extend(ours)
