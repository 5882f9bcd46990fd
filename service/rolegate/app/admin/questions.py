"""The RPCs that explain a workspace's policy."""

from typing import Any

from rolegate.app.admin.base import AdminBase


class Questions(AdminBase):
    async def Explain(self, request: Any, context: Any) -> Any:
        raise NotImplementedError

    WhoCan = GetMatrix = Explain
