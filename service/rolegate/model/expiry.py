"""The instant at which a `g2` line ends."""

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
    """In UTC and whole seconds. Raises Malformed."""
    return exact_instant(text).replace(microsecond=0)


def exact_instant(text: str) -> datetime:
    """In UTC. A bare date is 00:00 UTC. Raises Malformed."""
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


def written(moment: datetime) -> str:
    """The canonical spelling of what `instant` gave."""
    return moment.isoformat().replace("+00:00", "Z")
