"""The RPCs that grant addresses and objects. An address is an object of the kind "address"."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rolegate.app.admin.base import AdminBase, read_filter, read_person
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, read_access
from rolegate.app.paging import Page
from rolegate.decision.holders import parts_of
from rolegate.decision.workspace import Workspace
from rolegate.formats.rule_file import FILES
from rolegate.model import addresses, names
from rolegate.model.addresses import Access
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import storable_pattern
from rolegate.store.sql import rule_edits
from rolegate.v1 import admin_pb2 as pb


class Grants(AdminBase):
    async def GrantAddress(
        self, request: pb.GrantAddressRequest, context: CallContext
    ) -> pb.GrantAddressResponse:
        outcome = await self._set(request, context, ADDRESS, request.address, granted=True)
        return pb.GrantAddressResponse(**outcome)

    async def RevokeAddress(
        self, request: pb.RevokeAddressRequest, context: CallContext
    ) -> pb.RevokeAddressResponse:
        outcome = await self._set(request, context, ADDRESS, request.address, granted=False)
        return pb.RevokeAddressResponse(**outcome)

    async def GrantObject(
        self, request: pb.GrantObjectRequest, context: CallContext
    ) -> pb.GrantObjectResponse:
        outcome = await self._set(request, context, request.kind, request.object, granted=True)
        return pb.GrantObjectResponse(**outcome)

    async def RevokeObject(
        self, request: pb.RevokeObjectRequest, context: CallContext
    ) -> pb.RevokeObjectResponse:
        outcome = await self._set(request, context, request.kind, request.object, granted=False)
        return pb.RevokeObjectResponse(**outcome)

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
        found, token = page.of(rows, lambda row: "\t".join(row[:3]))
        response = pb.ListObjectsResponse(revision=revision, next_page_token=token)
        for user, kind, pattern, access in found:
            response.objects.add(
                user=user, kind=kind, object=pattern, access=ACCESS_NUMBERS[access]
            )
        return response

    async def _set(
        self, request: Any, context: CallContext, kind: str, pattern: str, *, granted: bool
    ) -> dict[str, Any]:
        self._require_database(FILES["addresses" if kind == ADDRESS else "objects"])
        who, pattern = read_person(request), read_pattern(kind, pattern)
        access = read_access(request.access) if granted else None
        return await self._change(
            request,
            context,
            "members",
            lambda c: rule_edits.set_grant(c, *who, kind, pattern, access),
        )

    async def _grants(self, request: Any, context: CallContext) -> tuple[str, Iterable["_Row"]]:
        """The revision, and the grants that a request lists."""
        workspace, only = read_filter(request)
        policy = await self._policy_for(request, context, "view", only)
        place = policy.workspaces.get(workspace)
        return policy.revision, _rows(place, [only] if only else place.subjects()) if place else ()


def read_pattern(kind: str, pattern: str) -> str:
    """As far as it can be read without the catalog, which alone knows the type of an object."""
    names.name(kind, "kind")
    return addresses.pattern(pattern) if kind == ADDRESS else storable_pattern(pattern)


class _Row(NamedTuple):
    user: str
    kind: str
    pattern: str
    access: Access


def _rows(place: Workspace, subjects: Iterable[str]) -> Iterator[_Row]:
    for subject in subjects:
        for key, granted in place.holder(subject).granted.items():
            yield _Row(subject, *parts_of(key), max(granted.accesses))
