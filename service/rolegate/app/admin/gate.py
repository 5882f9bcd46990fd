"""Authorizes the admin requests that are made on someone's behalf."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rolegate.app.admin.base import AdminBase, read_author, read_delegate
from rolegate.app.context import CallContext
from rolegate.decision.policy import Policy
from rolegate.model.catalog import Task

__all__ = ["Gate", "read_author", "read_delegate"]

_T = TypeVar("_T")


class Gate(AdminBase):
    async def policy(
        self, request: Any, context: CallContext, task: Task, *subjects: str | None
    ) -> Policy:
        return await self._policy_for(request, context, task, *subjects)

    async def read(
        self, request: Any, context: CallContext, task: Task, work: Callable[[], Awaitable[_T]]
    ) -> _T:
        if not request.HasField("on_behalf_of"):
            return await work()
        await self.policy(request, context, task)
        found = await work()
        await self.policy(request, context, task)
        return found
