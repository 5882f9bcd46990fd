"""When a role, a place in a group or a key ends: what the macro `end` offers, and reading it."""

from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Final, Literal, NamedTuple

from rolegate.common import durations
from rolegate.console import _words
from rolegate.console._forms import REVIEWED_AT, FormError, text
from rolegate.pages.serving import Form
from rolegate.v1.admin_pb2 import Group, Member, MemberGroup

End = datetime | Literal["keep"] | None
KEEP: Final = "keep"  # the service decides, so that nobody's access lasts longer by accident
NEVER = datetime.max.replace(tzinfo=UTC)  # for comparing ends

_LENGTHS = {
    timedelta(hours=1): "In an hour",
    timedelta(hours=8): "In 8 hours",
    timedelta(days=1): "In a day",
    timedelta(weeks=1): "In a week",
    timedelta(days=30): "In 30 days",
    timedelta(days=90): "In 90 days",
    timedelta(days=365): "In a year",
}


def lengths(latest: datetime | None) -> list[tuple[str, str]]:
    """Returns the value and the title of each length that ends by `latest`."""
    now = datetime.now(UTC)
    fitting = (span for span in _LENGTHS if latest is None or now + span <= latest)
    return [(durations.written(span), _LENGTHS[span]) for span in fitting]


def read_end(form: Form, name: str = "") -> End:
    """Returns the end that was chosen, None for never, or KEEP.

    The date and time count only if "On a date" is chosen, since they are hidden otherwise.
    """
    day, clock = text(form, f"end_date.{name}"), text(form, f"end_time.{name}")
    choice = form.get(f"end.{name}", "date" if day or clock else KEEP)
    if choice == KEEP:
        return KEEP
    if choice == "never":
        return None
    if not choice:
        raise FormError(f"Choose when {name or 'it'} ends.")
    if choice == "date" and not day:  # a browser sends a date that is half typed as empty
        raise FormError("The date of an end is missing or incomplete. Fill in all of it.")
    try:
        if span := durations.parse(choice):
            end = _start(form) + span
        elif choice == "date":
            end = datetime.combine(date.fromisoformat(day), time.fromisoformat(clock or "00:00"))
        else:
            end = datetime.fromisoformat(choice)
        end = end.replace(tzinfo=end.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise FormError("Write an end as a date such as 2030-01-31, and a time as 17:00.") from None
    if end.year == date.max.year:
        raise FormError("That end is too far away. For no end, choose “Never”.")
    if end <= datetime.now(UTC):
        raise FormError(f"The end {end.date()} {end:%H:%M} UTC has passed. Choose a later one.")
    return end


def read_first_end(form: Form, name: str = "") -> datetime | None:
    """Reads the end of something new, which has none to keep."""
    end = read_end(form, name)
    return None if end == KEEP else end


class Kept(NamedTuple):
    """What KEEP would mean for a new role of some people, or of a group."""

    ends: set[datetime]  # of their present roles, with NEVER for none
    differ: bool  # someone's roles end at different times, so it makes no default
    by_sign_in: bool  # someone's end comes from their sign-in, which the service does not keep


def kept_for(held: Iterable[Member | Group]) -> Kept:
    ends, differ, by_sign_in = set[datetime](), False, False
    for one in held:
        groups = one.groups if isinstance(one, Member) else ()
        own = {*map(end_of, one.timed_roles), *ends_through(filter(_words.by_rule, groups))}
        own |= {NEVER} if one.roles else set()
        differ |= len(own) > 1
        by_sign_in |= not own and max(ends_through(groups), default=NEVER) < NEVER
        ends |= own
    return Kept(ends, differ, by_sign_in)


def end_of(message: Any) -> datetime:
    return _words.time_of(message, "expire_time") or NEVER


def ends_through(groups: Iterable[MemberGroup]) -> Iterator[datetime]:
    """Yields the end of each role that a member has through these groups."""
    for group in groups:
        ends = {timed.role: end_of(timed) for timed in group.timed_roles}
        yield from (min(end_of(group), ends.get(role, NEVER)) for role in group.roles)


def _start(form: Form) -> datetime:
    """A length counts from the review, so that what is saved is the end that was shown."""
    start = datetime.fromisoformat(form[REVIEWED_AT]) if REVIEWED_AT in form else datetime.now(UTC)
    return start.replace(second=0, microsecond=0)  # so both halves of a double click agree
