"""One question for `decide`, whichever way it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rolegate.model import limits
from rolegate.model.addresses import Access, address, unicode_domain
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind
from rolegate.model.errors import Malformed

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
    pruned: bool = False  # the front end holds more arguments, and sends them if it is asked to


@dataclass(slots=True)
class AddressUse:
    """One place in a call that must hold an address, and what it holds."""

    argument: str | None  # None for a resolved address
    access: Access
    given: object
    address: str | None  # in its canonical spelling; None unless `given` is exactly one address
    flaw: Flaw = "invalid"  # why `address` is None, if it is
    unread: bool = False  # its domain is not ASCII, so `address` is None until `read` is called

    def read(self) -> None:
        self.address, self.unread = address(str(self.given)), False


def address_uses(
    entry: Entry, arguments: Mapping[str, object], resolved: Sequence[tuple[str, Access]]
) -> list[AddressUse]:
    """Every address that a call would use. Raises Malformed."""
    uses = []
    domains: set[str] = set()
    for name, access in entry.addresses:
        value = arguments.get(name)
        if isinstance(value, str):
            uses.append(_use(name, access, value, domains))
        elif not isinstance(value, list | tuple):
            uses.append(
                AddressUse(name, access, value, None, "absent" if value is None else "invalid")
            )
        elif not value:
            uses.append(AddressUse(name, access, value, None, "absent"))
        elif len(value) > limits.ADDRESSES:
            uses.append(AddressUse(name, access, value, None, "too many"))
        else:
            uses += [_use(name, access, item, domains) for item in value]
    for text, access in resolved:
        uses.append(_use(None, access, text, domains))
    if domains and sum(map(len, domains)) > limits.UNICODE_DOMAINS:
        raise Malformed(
            f"the domains that are not ASCII are over the limit of {limits.UNICODE_DOMAINS:,} "
            'characters in all; write them in their "xn--" form'
        )
    return uses


def _use(argument: str | None, access: Access, given: object, domains: set[str]) -> AddressUse:
    """Adds the domain of an address that it leaves unread to `domains`."""
    if not isinstance(given, str):
        return AddressUse(argument, access, given, None)
    if given.isascii() or (domain := unicode_domain(given)) is None:
        return AddressUse(argument, access, given, address(given))
    domains.add(domain)
    return AddressUse(argument, access, given, None, unread=True)
