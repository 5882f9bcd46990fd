"""Pages. A token names the last item given out, so a change between pages repeats nothing."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Sequence
from heapq import nsmallest
from typing import Protocol, TypeVar

from rolegate.model.errors import Malformed

_T = TypeVar("_T")
_USUAL, _MOST = 100, 1000
BAD_TOKEN = "page_token is not one that this list gave out"  # noqa: S105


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
            raise Malformed(BAD_TOKEN) from None
        if "\0" in self.after:
            raise Malformed(BAD_TOKEN)

    def cut(self, fetched: Sequence[_T], key: Callable[[_T], str]) -> tuple[Sequence[_T], str]:
        """The page, and the token for the next."""
        items = fetched[: self._size]
        more = len(fetched) > self._size
        return items, urlsafe_b64encode(key(items[-1]).encode()).decode() if more else ""

    def of(self, items: Iterable[_T], key: Callable[[_T], str]) -> tuple[Sequence[_T], str]:
        later = (item for item in items if key(item) > self.after)
        return self.cut(nsmallest(self.fetch, later, key), key)
