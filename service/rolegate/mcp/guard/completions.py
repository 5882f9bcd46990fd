"""Allows a completion only if the caller may use the prompt or resource that it completes."""

import asyncio
import re
from collections.abc import Mapping
from itertools import compress
from urllib.parse import quote, urlencode

from mcp.types import CompleteRequestParams, PromptReference

from rolegate.client.requests import Kind
from rolegate.common.selectors import Tree
from rolegate.common.uri_templates import entry_for, parameters_of, split_query
from rolegate.mcp._failures import Refused
from rolegate.mcp.guard.call import Call, CallChecker, Target
from rolegate.mcp.guard.protocol import Json
from rolegate.v1.policy_pb2 import ListAllowedToolsResponse

_VARIABLE = re.compile(r"\{(\+?)(\w+)\}")
_MOST_VALUES = 100  # the protocol's limit


class Completion:
    def __init__(
        self, checker: CallChecker, params: CompleteRequestParams, listed: ListAllowedToolsResponse
    ) -> None:
        self._kind: Kind
        self._parameters: list[str] = []  # of a resource's query
        if isinstance(params.ref, PromptReference):
            self._kind, self._name, entries = "prompt", params.ref.name, listed.prompts
        else:
            entries, template = listed.resources, params.ref.uri
            name = entry_for(template, {each.name for each in entries}) or template
            self._parameters = [*parameters_of(name), *parameters_of(template)]
            if params.argument.name in {*self._parameters} - {*parameters_of(name)}:
                name = template  # the catalog leaves this parameter out, so the check refuses it
            self._kind, self._name = "resource", name
        self._checker = checker
        self._user = listed.user
        self._argument = params.argument.name
        self._values = dict(params.context.arguments or {}) if params.context else {}
        self._values.pop(self._argument, None)
        self._entry = entry = next((each for each in entries if each.name == self._name), None)
        self._bound = list(Tree.of(entry.selectors, entry.address_arguments).below) if entry else []
        self._of_object = bool(entry and entry.selectors and self._argument in self._bound)

    async def check(self) -> Call:
        """Checks the arguments that are filled in. The one being typed cannot be checked yet.

        If that leaves nothing to check, it is enough that the entry is in the caller's list.
        """
        values = self._values
        if self._argument in self._bound:
            given = [values[argument] for argument in self._bound if argument in values]
            if self._of_object or not given:
                return Call(self._checker, Target(self._kind, self._name, values), self._user)
            values = values | {self._argument: given[0]}  # a stand-in, so the rest can be checked
        return await self._checker.check(self._target(values))

    async def filter_suggestions(self, result: Json) -> Json:
        """Drops the suggested objects that the caller may not use. File names can be secret too."""
        if not self._of_object or self._checker.requester.audit_only:
            return result
        offered = result["completion"]["values"][:_MOST_VALUES]
        usable = await asyncio.gather(*map(self._is_usable, offered))
        return result | {"completion": {"values": list(compress(offered, usable))}}

    async def _is_usable(self, value: str) -> bool:
        """Checks one suggestion, also using it for any bound argument that is still empty."""
        empty = [name for name in self._bound if not self._may_be_left_out(name)]
        target = self._target(dict.fromkeys([*empty, self._argument], value) | self._values)
        try:
            await self._checker.check(target)
        except Refused:
            return False
        return True

    def _may_be_left_out(self, name: str) -> bool:
        selectors = self._entry.selectors if self._entry and name in self._parameters else ()
        return any(selector.startswith(f"{name}?") for selector in selectors)

    def _target(self, values: Mapping[str, str]) -> Target:
        def expanded(match: re.Match[str]) -> str:
            # As in RFC 6570, only {+name} keeps slashes and existing percent-escapes.
            return quote(values.get(match[2]) or "x", safe="/%" if match[1] else "")

        if self._kind == "resource" and self._entry:
            uri = _VARIABLE.sub(expanded, split_query(self._name)[0])
            query = {name: values[name] for name in self._parameters if values.get(name)}
            return Target(
                "resource", f"{uri}?{urlencode(query, quote_via=quote)}" if query else uri
            )
        return Target(self._kind, self._name, values)
