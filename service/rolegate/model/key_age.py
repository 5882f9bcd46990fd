"""How long an API key may last, and when it counts as unused. A `max_age` of None is no limit."""

from datetime import datetime, timedelta

from rolegate.common import durations, plain_words
from rolegate.model import expiry
from rolegate.model.errors import Malformed

UNUSED_AFTER = timedelta(days=30)

# A client that asks for exactly the limit counts from its own clock, which may be ahead of ours.
_CLOCK_LEEWAY = timedelta(minutes=5)


def end_of_new_key(
    asked: datetime | None, created: datetime, max_age: timedelta | None
) -> datetime | None:
    """Returns when the key expires, which is never past the limit. Raises Malformed."""
    if max_age is None:
        return asked
    latest = created + max_age
    if asked and asked > latest + _CLOCK_LEEWAY:
        until = latest.replace(microsecond=0)
        limit = f"a new key may last at most {durations.in_words(max_age)}"
        raise Malformed(
            f"{limit} (the catalog's max_age), which is until {expiry.written(until)}",
            plain=f"{limit}, which is until {plain_words.moment(until)}",
        )
    return min(asked or latest, latest)


def outlives(end: datetime | None, created: datetime, max_age: timedelta | None) -> bool:
    return max_age is not None and (end is None or end - created > max_age)


def shortest(*max_ages: timedelta | None) -> timedelta | None:
    return min((age for age in max_ages if age is not None), default=None)
