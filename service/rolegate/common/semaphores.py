"""Limits how much each of many parties may do at once."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary


class Semaphores:
    """A semaphore for each name, which lasts for as long as someone holds it or waits for it."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, name: Hashable, count: int = 1) -> asyncio.Semaphore:
        return self._in_use.setdefault(name, asyncio.Semaphore(count))
