"""Makes an error say whom it concerns, in a request that is about several people."""

from collections.abc import Iterator, Set
from contextlib import contextmanager

from rolegate.common import plain_words
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Malformed


@contextmanager
def concerning(subject: str, among: Set[str]) -> Iterator[None]:
    """Adds a user or "group:NAME" to the block's error, if the request names others too."""
    note = f" (for {plain_words.subject(subject)})" if subject and len(among) > 1 else ""
    try:
        yield
    except Refused as error:
        raise Refused(error.refusal._replace(sentence=error.refusal.sentence + note)) from None
    except (Malformed, FailedPrecondition) as error:
        error.args, error.plain = (f"{error}{note}",), error.plain and error.plain + note
        raise
