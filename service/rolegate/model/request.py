"""The question that `decide` answers, and the addresses and objects that its call would use."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from rolegate.common.selectors import Fault, fold
from rolegate.model import limits
from rolegate.model.addresses import Access, unicode_domain
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry, Kind
from rolegate.model.depth import Depth
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS, ADDRESS_TYPE, ObjectType

# "unstated" means that the front end may have pruned what the selector would find.
Flaw = Fault | Literal["invalid", "unstated"]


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
    approved: bool = False  # a second person has agreed to this call
    recheck: bool = False  # an earlier check allowed this call, and used up its count and approval
    audit_only: bool = False
    exact_booleans: bool = True  # if not, `false` may stand in for a value that was pruned
    drops_empty: bool = False  # the front end leaves out the arguments that `empty` will name
    empty: tuple[str, ...] = ()  # set by `uses_of`: the selectors with an optional step that is ""
    resolved_addresses: int = 0  # how many of `resolved` came as addresses, and not as objects
    call_id: str = ""  # for the log; the checks of one call share it
    probe: bool = False  # nothing runs on the answer, so it is not logged
    preliminary: bool = False  # makes it a probe, if an allowed call would use something up
    reported: bool = False  # a front end's report of a call's outcome, and not a check
    target: tuple[str, str] | None = None  # the kind and id of an object that the tool is used on
    properties: Mapping[str, object] | None = None  # the target's; they can be bound as arguments

    def covers_selectors(self, entry: Entry) -> bool:
        """Returns whether `arguments` holds everything that the entry's selectors could find."""
        if self.selectors is None or self.kind == "resource":
            return True
        return all(selector in self.selectors for selector in entry.selectors)

    def lacks_arguments_for_approval(self, entry: Entry) -> bool:
        """An approver sees the whole call, so its check needs every argument."""
        return entry.approval is not None and not self.approved and self.selectors is not None

    def holds_back(self, entry: Entry) -> bool:
        """Returns whether the front end pruned arguments that the entry binds."""
        return self.pruned and not (
            self.covers_selectors(entry)
            and not self.lacks_arguments_for_approval(entry)
            and all(name in self.arguments for name, _ in entry.addresses)
        )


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
    protection: str = ""  # set by the check: the protected pattern that keeps the caller out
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
        uses += _selected(catalog, entry, request, arguments)
    for resolved in request.resolved:
        uses += resolved_uses(catalog, resolved, entry.depth_of(resolved[0]))
    read_values(uses)
    return uses


def resolved_uses(catalog: Catalog, resolved: ObjectAccess, depth: Depth) -> list[Use]:
    """Returns the uses of a value that is in no argument, for `read_values`. Raises Malformed."""
    kind, given, access = resolved
    type_ = catalog.type_of(kind)
    parts = type_.split(given) if type_.split else (given,)
    return [Use(kind, type_, None, access, part, depth=depth) for part in parts]


def read_values(uses: list[Use]) -> None:
    """Gives each use its canonical value, unless that is slow. Raises Malformed."""
    domains = set()
    for use in uses:
        if use.flaw != "invalid":
            continue
        given_text = (
            use.given if use.type.family == "address" and isinstance(use.given, str) else ""
        )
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
    catalog: Catalog, entry: Entry, request: Request, arguments: Mapping[str, object]
) -> list[Use]:
    uses: list[Use] = []
    stated = request.covers_selectors(entry)
    for selector, steps, kind, access, depth in entry.objects:
        type_ = catalog.type_of(kind)
        if not stated:
            uses.append(Use(kind, type_, selector, access, None, None, "unstated", True))
            continue
        found: list[tuple[Fault | None, object]] = []
        entry.tree.select(steps, arguments, found)
        if type_.split:
            found = [*islice(_split(type_.split, found), limits.OBJECTS + 1)]
        if len(uses) + len(found) > limits.OBJECTS:
            found = [("too many", None)]
        for flaw, given in found:
            # A server may take an empty path for the root, but an empty address names nobody.
            if flaw == "empty" and (request.drops_empty or type_.family == "address"):
                request.empty = tuple(dict.fromkeys((*request.empty, selector)))
                continue
            why: Flaw = flaw or "invalid"
            if given is False and not request.exact_booleans:
                given = None
            uses.append(Use(kind, type_, selector, access, given, None, why, True, depth))
    return uses


def _split(
    split: Callable[[str], Sequence[str]], found: list[tuple[Fault | None, object]]
) -> Iterator[tuple[Fault | None, object]]:
    for flaw, given in found:
        parts = split(given) if flaw is None and isinstance(given, str) else (given,)
        yield from ((flaw, part) for part in parts)
