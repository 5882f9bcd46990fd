"""The types of object that can be granted. Each kind in a catalog has one of them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from rolegate.model import addresses, paths, urls

# The one kind that every catalog has. Its grants are in addresses.csv.
ADDRESS = "address"


@dataclass(frozen=True, slots=True, eq=False)
class ObjectType:
    name: str
    # Returns a value's canonical spelling, or None unless it is exactly one valid value.
    canonical: Callable[[object], str | None]
    # Returns a grant's pattern in its canonical spelling. Raises Malformed.
    pattern: Callable[[str], str]
    # Returns every pattern that could cover a canonical value or a pattern, the narrowest first.
    patterns_over: Callable[[str], Sequence[str]]
    # Completes a refusal's sentence that ends in "which is not".
    described: str


TYPES = {
    type_.name: type_
    for type_ in (
        ObjectType(
            "address",
            lambda given: addresses.address(given) if isinstance(given, str) else None,
            addresses.pattern,
            addresses.patterns_over,
            "exactly one address",
        ),
        ObjectType(
            "path",
            paths.path,
            paths.path_pattern,
            paths.patterns_over_path,
            'an absolute path with no ".", ".." or empty segment and no backslash',
        ),
        ObjectType(
            "name",
            paths.name,
            paths.name_pattern,
            paths.patterns_over_name,
            'a whole number, or a name with no ".", ".." or empty segment, backslash or JSON',
        ),
        ObjectType(
            "url",
            urls.origin,
            urls.pattern,
            urls.patterns_over,
            "an absolute URL with an ASCII host and no user part, backslash or space",
        ),
    )
}
ADDRESS_TYPE, PATH_TYPE = TYPES["address"], TYPES["path"]


def within_allowlist(kind: str, pattern: str, allowlist: Collection[str] | None) -> Collection[str]:
    """Returns what a key's or app's allowlist leaves of a pattern. It limits only addresses."""
    if kind == ADDRESS and allowlist is not None:
        return addresses.overlap({pattern}, allowlist)
    return (pattern,)
