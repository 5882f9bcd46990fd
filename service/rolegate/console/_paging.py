"""Keeps a list's current page and search text in the URL."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

PAGE = 25
_T = TypeVar("_T")
# The service's tokens lead only forward, so the URL keeps those of the last few pages.
_REMEMBERED = 8


class Paging:
    """The state of one list. Give a `prefix` if a page has two."""

    def __init__(self, query: QueryParams, prefix: str = "") -> None:
        self.search_field, self._field = f"{prefix}search", f"{prefix}page"
        self.search = query.get(self.search_field, "").strip()
        self._trail = query.getlist(self._field)
        self._kept = [(name, value) for name, value in query.multi_items() if name != self._field]
        self._next = ""

    @property
    def token(self) -> str:
        return self._trail[-1] if self._trail else ""

    @property
    def other_fields(self) -> list[tuple[str, str]]:
        """The query's other fields, which the search form must keep."""
        return [(name, value) for name, value in self._kept if name != self.search_field]

    def fields(self, size: int = PAGE) -> dict[str, Any]:
        """Returns the search and paging fields of a list request."""
        return {"search": self.search, "page_size": size, "page_token": self.token}

    def note(self, response: _T) -> _T:
        """Remembers the response's `next_page_token`, and returns the response."""
        self._next = getattr(response, "next_page_token", "")
        return response

    def of(self, items: Iterable[_T], key: Callable[[_T], str]) -> list[_T]:
        """Returns the current page of a list that the service does not page itself."""
        search = self.search.casefold()
        later = (one for one in items if key(one) > self.token and search in key(one).casefold())
        found = sorted(later, key=key)
        self._next = key(found[PAGE - 1]) if len(found) > PAGE else ""
        return found[:PAGE]

    def links(self) -> list[tuple[str, str]]:
        trail, links = self._trail, []
        if trail:
            links.append(("First page", self._url([])))
        if len(trail) > 1:
            links.append(("Previous", self._url(trail[:-1])))
        if self._next:
            links.append(("Next", self._url([*trail, self._next][-_REMEMBERED:])))
        return links

    def _url(self, trail: list[str]) -> str:
        return "?" + urlencode([*self._kept, *((self._field, token) for token in trail)])
