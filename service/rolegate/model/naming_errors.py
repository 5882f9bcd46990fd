"""Makes an error say whom it concerns, in a request that is about several people."""

from collections.abc import Iterator
from contextlib import contextmanager

from rolegate.common import plain_words
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Malformed


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Adds a user or "group:NAME", unless that is empty, to an error about the block's input."""
    note = f" (for {plain_words.subject(subject)})" if subject else ""
    try:
        yield
    except Refused as error:
        raise Refused(error.refusal._replace(sentence=error.refusal.sentence + note)) from None
    except (Malformed, FailedPrecondition) as error:
        error.args, error.plain = (f"{error}{note}",), error.plain and error.plain + note
        raise
