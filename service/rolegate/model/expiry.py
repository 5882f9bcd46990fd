"""Reads, checks and writes the time at which a role, a key or an app's access ends."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from rolegate.model.errors import Malformed
from rolegate.model.names import quoted

# Narrower than fromisoformat, which would also read a spreadsheet's serial number as a date.
_ISO = re.compile(
    r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?P<zone> ?(?:Z|[+-]\d\d:?\d\d))?)?",
    re.ASCII,
).fullmatch


def instant(text: str) -> datetime:
    """Parses a time as `exact_instant` does, and rounds it down to a second."""
    return exact_instant(text).replace(microsecond=0)


def exact_instant(text: str) -> datetime:
    """Parses an ISO 8601 time into UTC. A bare date means 00:00 UTC. Raises Malformed."""
    spelt = text.upper().replace(" UTC", "Z")
    if not (parts := _ISO(spelt)):
        raise Malformed(
            f"{quoted(text)} is not a date in the form YYYY-MM-DD; "
            "a spreadsheet may have respelled it"
        )
    if parts["time"] and not parts["zone"]:
        raise Malformed(f"{quoted(text)} has a time but no time zone")
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(spelt)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise Malformed(f"there is no such date or time as {quoted(text)}")


def in_the_future(moment: datetime) -> datetime:
    """Returns `moment`, or raises Malformed if it cannot be the end of something new."""
    # In another time zone, the very last hours would read back as the year 10000.
    if not datetime.now(UTC) < moment < datetime(9999, 1, 1, tzinfo=UTC):
        when = "must lie in the future, before the year 9999"
        raise Malformed(f"expire_time {when}", plain=f"the end {when}")
    return moment


def written(moment: datetime) -> str:
    """Returns a time in UTC as a policy file spells it, such as 2027-01-02T09:00:00Z."""
    return moment.isoformat().replace("+00:00", "Z")
