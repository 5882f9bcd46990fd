"""The RPC that lists the decisions that were kept."""

from typing import Any

from rolegate.app.admin.base import AdminBase


class Decisions(AdminBase):
    async def ListDecisions(self, request: Any, context: Any) -> Any:
        raise NotImplementedError
