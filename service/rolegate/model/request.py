"""The question that `decide` answers, whichever transport it came by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rolegate.model.addresses import Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind


class ObjectAccess(NamedTuple):
    kind: str
    object: str
    access: Access


@dataclass(slots=True)  # one is made for each check, and a frozen one is slow to make
class Request:
    """May this caller use this tool, prompt or resource in this workspace?"""

    caller: Caller
    workspace: str
    name: str  # for a resource, its URI
    arguments: Mapping[str, object] = field(default_factory=dict)
    resolved: Sequence[ObjectAccess] = ()  # addresses and objects that the handler looked up itself
    kind: Kind = "tool"
    pruned: bool = False  # the front end holds more arguments, and sends them if it is asked to
    selectors: Collection[str] | None = ()  # what `arguments` was pruned for; None if it is whole
    confirmed: bool = False
    audit_only: bool = False
    resolved_addresses: int = 0  # how many of `resolved` came as addresses, and not as objects
    call_id: str = ""  # for the log; the checks of one call share it
    probe: bool = False  # nothing runs on the answer, so it is not logged
    reported: bool = False  # a front end's report of a call's outcome, and not a check
    target: tuple[str, str] | None = None  # the kind and id of an object that the tool is used on

    def covers_selectors(self, entry: Entry) -> bool:
        """Returns whether `arguments` holds everything that the entry's selectors could find."""
        if self.selectors is None or self.kind == "resource":
            return True
        return all(selector in self.selectors for selector in entry.selectors)

    def holds_back(self, entry: Entry) -> bool:
        """Returns whether the front end pruned arguments that the entry binds."""
        return self.pruned and not (
            self.covers_selectors(entry)
            and all(name in self.arguments for name, _ in entry.addresses)
        )
