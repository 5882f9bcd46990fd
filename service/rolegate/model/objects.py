"""The types of object that can be granted. Each kind in a catalog has one of them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rolegate.model import addresses, numbers, path_spellings, paths, urls
from rolegate.model.names import ANY
from rolegate.model.personal import USER, expanded
from rolegate.model.protections import Protections

# The one kind that every catalog has. Its grants are in addresses.csv.
ADDRESS = "address"

# How canonical values are matched. Types that differ only in their spellings share a family.
Family = Literal["address", "path", "name", "url", "number"]


@dataclass(frozen=True, slots=True)
class ObjectType:
    """A type as one kind has it, with that kind's protected patterns."""

    name: str
    family: Family
    # Returns a value's canonical spelling, or None unless it is exactly one valid value.
    canonical: Callable[[object], str | None] = field(compare=False)
    # Returns a grant's pattern in its canonical spelling. Raises Malformed.
    pattern: Callable[[str], str] = field(compare=False)
    # Returns the patterns that cover a canonical value or a pattern, the narrowest first. It leaves
    # out ranges and {user}, and ignores protections; `opens` knows of all three.
    patterns_over: Callable[[str], Sequence[str]] = field(compare=False)
    # Completes a refusal's sentence that ends in "which is not".
    described: str = field(compare=False)
    # Splits a string that may hold several values into at least one part. Each is read as a value.
    split: Callable[[str], Sequence[str]] | None = field(default=None, compare=False)
    personal: bool = True  # whether {user} in a pattern stands for the caller
    protections: Protections | None = None

    @property
    def protected_patterns(self) -> tuple[str, ...]:
        return self.protections.patterns if self.protections else ()

    def is_personal(self, pattern: str) -> bool:
        return self.personal and USER in pattern

    def for_person(self, pattern: str, user: str) -> str | None:
        """Returns a pattern with the person's id in it, or None if it gives them nothing."""
        if not self.is_personal(pattern):
            return pattern
        own = expanded(pattern, user)
        return own if own and self.opens(pattern, own, user) else None

    def opens(self, pattern: str, inner: str, user: str = "") -> bool:
        """Returns whether a grant of `pattern` gives all that a grant of `inner` would.

        {user} in both stands for the same person. If that person is known, pass `user`: then
        "/home/{user}/**" opens "/home/kim/a" too.
        """
        if self.family == "number":
            return numbers.in_range(inner, pattern)
        over = self.patterns_over(inner)
        if pattern not in over and not (user and self.personal and expanded(pattern, user) in over):
            return False
        return not self.protections or bool(self.protections.admitted((pattern,), inner))

    def literal_patterns_opening(self, value: str) -> Sequence[str]:
        """Returns the patterns that open a call's value, but for ranges and those with {user}."""
        patterns = self.literal_patterns_over(value)
        return self.protections.admitted(patterns, value) if self.protections else patterns

    def literal_patterns_over(self, value: str) -> Sequence[str]:
        """Returns the same, as if nothing were protected."""
        patterns = self.patterns_over(value)
        if USER in value and self.personal:
            return [pattern for pattern in patterns if USER not in pattern]
        return patterns

    def protecting(self, patterns: Collection[str]) -> "ObjectType":
        """Returns the type with these protections too, which must come from `protectable`."""
        if not patterns:
            return self
        both = *self.protected_patterns, *patterns
        return replace(self, protections=Protections(self.family, both))


# The type of the built-in kind. A mail address never follows from a user's id or a role.
ADDRESS_TYPE = ObjectType(
    "address",
    "address",
    lambda given: addresses.address(given) if isinstance(given, str) else None,
    addresses.pattern,
    addresses.patterns_over,
    "exactly one address",
    personal=False,
)

_ADDRESS_OBJECT = replace(
    ADDRESS_TYPE,
    pattern=lambda text: text if text == USER else addresses.pattern(text),
    personal=True,
)
_PLAIN_SEGMENTS = 'with no ".", ".." or empty segment'


def _path_type(
    name: str,
    read: Callable[[object], str | None],
    forms: str,
    described: str,
    patterns_over: Callable[[str], Sequence[str]] = paths.patterns_over_path,
) -> ObjectType:
    pattern = path_spellings.pattern_reader(read, forms)
    return ObjectType(name, "path", read, pattern, patterns_over, described)


TYPES = {
    type_.name: type_
    for type_ in (
        _ADDRESS_OBJECT,
        replace(
            _ADDRESS_OBJECT,
            name="address-list",
            described="an address; put commas between addresses, and quotes around a name with one",
            split=addresses.split,
        ),
        ObjectType(
            "path",
            "path",
            paths.path,
            paths.path_pattern,
            paths.patterns_over_path,
            f"an absolute path {_PLAIN_SEGMENTS} and no backslash",
        ),
        _path_type(
            "macos-path",
            path_spellings.macos_path,
            "an absolute path, /FOLDER/**",
            f"an absolute path {_PLAIN_SEGMENTS} and no backslash, outside /System/Volumes",
        ),
        _path_type(
            "windows-path",
            path_spellings.windows_path,
            "a full path, C:/FOLDER/**, //SERVER/SHARE/**",
            f"a full Windows path {_PLAIN_SEGMENTS}, and no short name such as PROGRA~1, "
            "wildcard, variable, stream, device, or dot or space at the end of a name",
            path_spellings.patterns_over_windows_path,
        ),
        _path_type(
            "relative-path",
            path_spellings.relative_path,
            "a relative path, FOLDER/**",
            f"a relative path {_PLAIN_SEGMENTS}, backslash or short name such as PROGRA~1, and no "
            '"~", "$", "-" or drive at its start',
            path_spellings.patterns_over_relative_path,
        ),
        _path_type(
            "file-uri",
            path_spellings.file_uri,
            "an absolute path, /FOLDER/**",
            f"a file:/// URI {_PLAIN_SEGMENTS}, and no host, drive, query, fragment or needless %",
        ),
        ObjectType(
            "name",
            "name",
            paths.name,
            paths.name_pattern,
            paths.patterns_over_name,
            'a whole number, or a name with no ".", ".." or empty segment, backslash or JSON',
        ),
        ObjectType(
            "url",
            "url",
            urls.origin,
            urls.pattern,
            urls.patterns_over,
            "an absolute URL with an ASCII host and no user part, backslash or space",
            personal=False,
        ),
        ObjectType(
            "number",
            "number",
            numbers.number,
            numbers.pattern,
            lambda canonical: (canonical, ANY),
            "a plain number of at most 15 digits",
            personal=False,
        ),
    )
}


def within_allowlist(kind: str, pattern: str, allowlist: Collection[str] | None) -> Collection[str]:
    """Returns what a key's or app's allowlist leaves of a pattern. It limits only addresses."""
    if kind == ADDRESS and allowlist is not None:
        return addresses.overlap({pattern}, allowlist)
    return (pattern,)
