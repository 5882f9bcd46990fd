"""Reads the lists that the service returns a page at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from rolegate.client.blocking import finish
from rolegate.client.errors import InvalidRequest
from rolegate.v1.admin_pb2 import Group
from rolegate.v1.decisions_pb2 import ListDecisionsResponse

MAX_PAGE_SIZE = 1000


class _ListRequest(Protocol):
    page_size: int
    page_token: str


class _ListResponse(Protocol):
    next_page_token: str


_Request = TypeVar("_Request", bound=_ListRequest)
_Page = TypeVar("_Page", bound=_ListResponse)


async def pages(
    send: Callable[[_Request], Awaitable[_Page]], request: _Request
) -> AsyncIterator[_Page]:
    """Yields each page of the list that `request` asks for."""
    request.page_token = ""
    yield (page := await send(request))
    while page.next_page_token:
        request.page_token = page.next_page_token
        yield (page := await send(request))


def blocking_pages(send: Callable[[_Request], _Page], request: _Request) -> Iterator[_Page]:
    """The blocking form of `pages`."""

    async def send_now(request: _Request) -> _Page:
        return send(request)

    remaining = pages(send_now, request)
    while (page := finish(anext(remaining, None))) is not None:
        yield page


async def all_pages(
    send: Callable[[_Request], Awaitable[_Page]],
    request: _Request,
    field: str,
    limit: int | None = None,
) -> _Page:
    """Fetches the list that `request` asks for, and returns it as one page. See `join_pages`."""
    if limit is not None and limit < 1:
        raise InvalidRequest("limit must be 1 or more")
    request.page_size = min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    found, count = [], 0
    async for page in pages(send, request):
        found.append(page)
        count += len(getattr(page, field))
        if limit is not None and count >= limit:
            break
    return join_pages(found, field, limit)


def join_pages(found: Iterable[_Page], field: str, limit: int | None = None) -> _Page:
    """Returns the first page, with later pages' items added to its `field`, up to `limit`."""
    remaining = iter(found)
    whole = next(remaining)
    items = getattr(whole, field)
    while (limit is None or len(items) < limit) and (page := next(remaining, None)) is not None:
        items.extend(getattr(page, field))
        if isinstance(whole, ListDecisionsResponse) and isinstance(page, ListDecisionsResponse):
            # Each page names the gaps in its own span of time, and a gap can span several pages.
            whole.gaps.extend([gap for gap in page.gaps if gap not in whole.gaps])
    del items[limit or len(items) :]
    whole.next_page_token = ""
    return whole


def whole_groups(parts: Iterable[Group]) -> list[Group]:
    """Joins the parts of each group, since ListGroups splits a large group across pages."""
    groups: dict[str, Group] = {}
    for part in parts:
        if (group := groups.setdefault(part.name, part)) is not part:
            group.members.extend(part.members)
    return list(groups.values())
