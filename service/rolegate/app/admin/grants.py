"""The RPCs that grant addresses and objects. An address is an object of the kind "address"."""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from typing import Any, NamedTuple

from rolegate.app.admin.base import AdminBase, read_filter
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, read_search
from rolegate.app.paging import Page
from rolegate.decision.holders import parts_of
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import Access
from rolegate.model.objects import ADDRESS
from rolegate.v1 import admin_pb2 as pb

_SHOWN = 10  # of a member's or a group's grants, in a list


class Grants(AdminBase):
    async def GrantAddress(
        self, request: pb.GrantAddressRequest, context: CallContext
    ) -> pb.GrantAddressResponse:
        return pb.GrantAddressResponse(**await self._edit(request, context))

    async def RevokeAddress(
        self, request: pb.RevokeAddressRequest, context: CallContext
    ) -> pb.RevokeAddressResponse:
        return pb.RevokeAddressResponse(**await self._edit(request, context))

    async def GrantObject(
        self, request: pb.GrantObjectRequest, context: CallContext
    ) -> pb.GrantObjectResponse:
        return pb.GrantObjectResponse(**await self._edit(request, context))

    async def RevokeObject(
        self, request: pb.RevokeObjectRequest, context: CallContext
    ) -> pb.RevokeObjectResponse:
        return pb.RevokeObjectResponse(**await self._edit(request, context))

    async def ListAddresses(
        self, request: pb.ListAddressesRequest, context: CallContext
    ) -> pb.ListAddressesResponse:
        page, (revision, rows) = Page(request), await self._grants(request, context)
        found, token = page.of(
            (row for row in rows if row.kind == ADDRESS), lambda row: f"{row.user}\t{row.pattern}"
        )
        response = pb.ListAddressesResponse(revision=revision, next_page_token=token)
        for user, _kind, pattern, access in found:
            response.addresses.add(user=user, address=pattern, access=ACCESS_NUMBERS[access])
        return response

    async def ListObjects(
        self, request: pb.ListObjectsRequest, context: CallContext
    ) -> pb.ListObjectsResponse:
        page, (revision, rows) = Page(request), await self._grants(request, context)
        search = read_search(request.search)
        rows = (row for row in rows if search in row.pattern.casefold())
        found, token = page.of(rows, lambda row: "\t".join(row[:3]))
        response = pb.ListObjectsResponse(revision=revision, next_page_token=token)
        for user, kind, pattern, access in found:
            response.objects.add(
                user=user, kind=kind, object=pattern, access=ACCESS_NUMBERS[access]
            )
        return response

    async def _grants(self, request: Any, context: CallContext) -> tuple[str, Iterable["_Row"]]:
        """The revision, and the grants that a request lists."""
        workspace, only = read_filter(request)
        policy = await self._policy_for(request, context, "view", only)
        place = policy.workspaces.get(workspace)
        return policy.revision, _rows(place, [only] if only else place.subjects()) if place else ()


def add_objects(message: pb.Member | pb.Group, place: Workspace, subject: str) -> None:
    rows = _rows(place, [subject])
    for row in nsmallest(_SHOWN, rows, lambda row: (row.kind != ADDRESS, row)):
        message.objects.add(kind=row.kind, object=row.pattern, access=ACCESS_NUMBERS[row.access])
    message.object_count = len(place.holder(subject).granted)


class _Row(NamedTuple):
    user: str
    kind: str
    pattern: str
    access: Access


def _rows(place: Workspace, subjects: Iterable[str]) -> Iterator[_Row]:
    for subject in subjects:
        for key, granted in place.holder(subject).granted.items():
            yield _Row(subject, *parts_of(key), max(granted.accesses))
