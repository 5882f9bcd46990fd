"""Finds the addresses and objects that a call would use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rolegate.common.selectors import Fault, fold
from rolegate.model import limits
from rolegate.model.addresses import Access, unicode_domain
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.depth import Depth
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS, ADDRESS_TYPE, ObjectType
from rolegate.model.request import Request

# "unstated" means that the front end may have pruned what the selector would find.
Flaw = Fault | Literal["invalid", "unstated"]


@dataclass(slots=True)
class Use:
    """An address or object that a call uses, or an argument that should have named one."""

    kind: str
    type: ObjectType
    argument: str | None  # or the selector; None if the handler resolved the value
    access: Access
    given: object
    value: str | None = None  # in its canonical spelling; None unless `given` is exactly one
    flaw: Flaw = "invalid"  # why `value` is None, if it is
    selected: bool = False  # by a selector, and not as one of the entry's `addresses`
    depth: Depth = "unknown"
    unread: bool = False  # its domain is not ASCII, so `value` is None until `read` is called

    def read(self) -> None:
        self.value, self.unread = self.type.canonical(self.given), False


def uses_of(
    catalog: Catalog, entry: Entry, request: Request, arguments: Mapping[str, object]
) -> list[Use]:
    """Returns a Use for each bound or resolved value. Raises Malformed.

    `arguments` are the request's own, or the values in a resource's URI.
    """
    uses = _addresses(entry, arguments) if entry.addresses else []
    if entry.objects:
        uses += _selected(catalog, entry, arguments, request.covers_selectors(entry))
    for kind, given, access in request.resolved:
        type_, depth = catalog.type_of(kind), entry.depth_of(kind)
        uses.append(Use(kind, type_, None, access, given, depth=depth))

    domains = set()
    for use in uses:
        if use.flaw != "invalid":
            continue
        given_text = use.given if use.type is ADDRESS_TYPE and isinstance(use.given, str) else ""
        if given_text.isascii() or (domain := unicode_domain(given_text)) is None:
            use.value = use.type.canonical(use.given)
        else:
            use.unread = True
            domains.add(domain)
    if domains and sum(map(len, domains)) > limits.UNICODE_DOMAINS:
        raise Malformed(
            f"the domains that are not ASCII are over the limit of {limits.UNICODE_DOMAINS:,} "
            'characters in all; write them in their "xn--" form'
        )
    return uses


def _addresses(entry: Entry, arguments: Mapping[str, object]) -> list[Use]:
    uses = []
    for name, access in entry.addresses:
        given = arguments.get(name)
        flaw: Flaw = "absent" if given is None else "invalid"
        if isinstance(given, (list, tuple)):
            if 0 < len(given) <= limits.ADDRESSES:
                uses += [Use(ADDRESS, ADDRESS_TYPE, name, access, item) for item in given]
                continue
            flaw = "too many" if given else "absent"
        uses.append(Use(ADDRESS, ADDRESS_TYPE, name, access, given, None, flaw))
    for twin in entry.tree.twins(arguments):
        mistaken = (bound for bound in entry.addresses if fold(bound[0]) == fold(str(twin)))
        uses += [Use(ADDRESS, ADDRESS_TYPE, *bound, twin, None, "twin") for bound in mistaken]
    return uses


def _selected(
    catalog: Catalog, entry: Entry, arguments: Mapping[str, object], stated: bool
) -> list[Use]:
    uses: list[Use] = []
    for selector, steps, kind, access, depth in entry.objects:
        type_ = catalog.type_of(kind)
        if not stated:
            uses.append(Use(kind, type_, selector, access, None, None, "unstated", True))
            continue
        found: list[tuple[Fault | None, object]] = []
        entry.tree.select(steps, arguments, found)
        if len(uses) + len(found) > limits.OBJECTS:
            found = [("too many", None)]
        for flaw, given in found:
            why: Flaw = flaw or "invalid"
            uses.append(Use(kind, type_, selector, access, given, None, why, True, depth))
    return uses
