"""Cuts lists into pages. A token names the last item, so no edit makes an item repeat."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from heapq import nsmallest
from itertools import islice
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from rolegate.model.errors import Malformed

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)
_USUAL, _MOST = 100, 1000
_FULL_BYTES = 1024 * 1024  # a gRPC client takes four times as much, unless it is told otherwise


class BadPageToken(Malformed):
    def __init__(self) -> None:
        super().__init__(
            "page_token is not one that this list gave out",
            plain="this list has no such page; go back to its first page",
        )


class _Paged(Protocol):
    page_size: int
    page_token: str


class Page:
    def __init__(self, request: _Paged) -> None:
        if request.page_size < 0:
            raise Malformed("page_size is negative")
        self._size = min(request.page_size or _USUAL, _MOST)
        self.fetch = self._size + 1  # one more tells whether there is a next page
        try:
            self.after = b64decode(request.page_token, b"-_", validate=True).decode()
        except ValueError:
            raise BadPageToken from None
        if "\0" in self.after:
            raise BadPageToken

    def cut(self, later: Iterable[_T], key: Callable[[_T], str]) -> tuple[list[_T], str]:
        """Returns a page and the next one's token, given the items past `after` in order."""
        items = list(islice(later, self.fetch))
        more = len(items) > self._size
        return items[: self._size], self.token(key(items[-2])) if more else ""

    def fill(self, later: Iterable[_M], key: Callable[[_M], str]) -> tuple[list[_M], str]:
        """Does what `cut` does, but ends the page early once its messages are large."""
        items: list[_M] = []
        size = 0
        for item in later:
            if len(items) == self._size or size >= _FULL_BYTES:
                return items, self.token(key(items[-1]))
            items.append(item)
            size += item.ByteSize()
        return items, ""

    @staticmethod
    def token(after: str) -> str:
        return urlsafe_b64encode(after.encode()).decode()

    def of(self, items: Iterable[_T], key: Callable[[_T], str]) -> tuple[list[_T], str]:
        """Does what `cut` does, given all the items in any order."""
        later = (item for item in items if key(item) > self.after)
        return self.cut(nsmallest(self.fetch, later, key), key)
