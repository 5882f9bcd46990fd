"""The RPCs that switch a tool, prompt or resource off and on."""

from collections.abc import Iterator
from typing import Any

from rolegate.app.admin.base import AdminBase
from rolegate.app.context import CallContext
from rolegate.app.messages import KIND_NUMBERS
from rolegate.formats.catalog_file import CATALOG
from rolegate.model import names
from rolegate.model.catalog import KINDS, Catalog, EntryName
from rolegate.model.errors import Malformed
from rolegate.store.sql import rule_edits
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import policy_pb2

_KINDS = {number: kind for kind, number in KIND_NUMBERS.items()}


class Switches(AdminBase):
    async def DisableTool(
        self, request: pb.DisableToolRequest, context: CallContext
    ) -> pb.DisableToolResponse:
        self._require_database(CATALOG)
        if not names.label(request.reason, "reason").strip():
            raise Malformed("reason is empty; those who are refused will be told it")
        return pb.DisableToolResponse(**await self._switch(request, context, request.reason))

    async def EnableTool(
        self, request: pb.EnableToolRequest, context: CallContext
    ) -> pb.EnableToolResponse:
        self._require_database(CATALOG)
        return pb.EnableToolResponse(**await self._switch(request, context, ""))

    async def _switch(self, request: Any, context: CallContext, reason: str) -> dict[str, Any]:
        if (kind := _KINDS.get(request.kind or policy_pb2.KIND_TOOL)) is None:
            raise Malformed("kind must be KIND_TOOL, KIND_PROMPT or KIND_RESOURCE")
        name = EntryName(kind, request.name)
        return await self._change(
            request, context, "roles", lambda c: rule_edits.switch(c, name, reason)
        )


def disabled_in(catalog: Catalog) -> Iterator[pb.DisabledTool]:
    for kind in KINDS:
        for entry in catalog.section(kind).values():
            if entry.disabled:
                yield pb.DisabledTool(
                    name=entry.name, kind=KIND_NUMBERS[kind], reason=entry.disabled
                )
