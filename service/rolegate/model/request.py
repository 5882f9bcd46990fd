"""One question for `decide`, whichever way it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rolegate.model import limits
from rolegate.model.addresses import Access, address
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind

Flaw = Literal["absent", "invalid", "too many"]


@dataclass(slots=True)  # one is made for each check, and a frozen one is slow to make
class Request:
    """May this caller use this tool, prompt or resource in this workspace?"""

    caller: Caller
    workspace: str
    name: str  # for a resource, its URI
    arguments: Mapping[str, object] = field(default_factory=dict)
    resolved: Sequence[tuple[str, Access]] = ()  # addresses that the handler looked up itself
    kind: Kind = "tool"


@dataclass(slots=True)
class AddressUse:
    """One place in a call that must hold an address, and what it holds."""

    argument: str | None  # None for a resolved address
    access: Access
    given: object
    address: str | None  # in its canonical spelling; None unless `given` is exactly one address
    flaw: Flaw = "invalid"  # why `address` is None, if it is


def address_uses(
    entry: Entry, arguments: Mapping[str, object], resolved: Sequence[tuple[str, Access]]
) -> list[AddressUse]:
    """Every address that a call would use."""
    uses = []
    for name, access in entry.addresses:
        value = arguments.get(name)
        if isinstance(value, str):
            uses.append(AddressUse(name, access, value, address(value)))
        elif not isinstance(value, list | tuple):
            uses.append(
                AddressUse(name, access, value, None, "absent" if value is None else "invalid")
            )
        elif not value:
            uses.append(AddressUse(name, access, value, None, "absent"))
        elif len(value) > limits.ADDRESSES:
            uses.append(AddressUse(name, access, value, None, "too many"))
        else:
            for item in value:
                found = address(item) if isinstance(item, str) else None
                uses.append(AddressUse(name, access, item, found))
    for text, access in resolved:
        uses.append(AddressUse(None, access, text, address(text)))
    return uses
