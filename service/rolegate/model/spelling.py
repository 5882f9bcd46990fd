"""Suggests the nearest known word, at a bounded cost however many mistakes a file holds."""

from collections.abc import Collection
from difflib import SequenceMatcher, get_close_matches

from rolegate.model import limits
from rolegate.model.errors import NotFound
from rolegate.model.names import quoted

_MOST_COMPARISONS = 50_000
_USUAL_LENGTH = 24  # of a word, up to which a comparison counts as one


class Speller:
    def __init__(self) -> None:
        self._left = _MOST_COMPARISONS
        self._found: dict[tuple[str, int], tuple[str | None, object]] = {}

    def did_you_mean(
        self, word: str, known: Collection[str], *, prefix: str = "", likeness: float = 0
    ) -> str:
        """Returns 'did you mean "…"?', or "". `known` must not change between calls."""
        key = word, id(known)
        cost = len(known) * max(1, len(word) // _USUAL_LENGTH) ** 3  # as difflib's worst case grows
        if key not in self._found and cost <= self._left and len(word) <= limits.NAME:
            self._left -= cost
            by_folded = {candidate.casefold(): candidate for candidate in sorted(known)}
            close = [by_folded[m] for m in get_close_matches(word.casefold(), by_folded, n=1)]
            self._found[key] = close[0] if close else None, known  # kept, so its id is not reused
        match, _ = self._found.get(key, (None, None))
        if match is None or (likeness and SequenceMatcher(None, word, match).ratio() < likeness):
            return ""
        return f"did you mean {quoted(prefix + match)}?"


def require_known(what: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        hint = Speller().did_you_mean(name, known)
        raise NotFound(with_hint(f"the policy has no {what} {quoted(name)}", hint))
    return name


def with_hint(words: str, hint: str) -> str:
    return f"{words}; {hint}" if hint else words
