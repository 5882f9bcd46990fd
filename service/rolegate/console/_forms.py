"""Reads what people type into forms."""

from datetime import UTC, date, datetime, time

from rolegate.pages.rendering import Form


class FormError(Exception):
    """A form is filled in wrongly. The argument is the sentence to show next to it."""


def text(form: Form, field: str) -> str:
    """Returns a field's value, without the spaces that pasting often adds around it."""
    return form.get(field, "").strip()


def required(form: Form, field: str, complaint: str) -> str:
    if not (given := text(form, field)):
        raise FormError(complaint)
    return given


def read_end(form: Form, name: str = "") -> datetime | None:
    """Returns the expiry in the date and time fields of the `end` macro, or None if empty."""
    day, clock = text(form, f"end_date.{name}"), text(form, f"end_time.{name}")
    if not day:
        if clock:  # they meant to set an expiry, so do not treat it as none
            raise FormError("An end has a time but no date. Add the date, or clear the time.")
        return None
    try:
        at = time.fromisoformat(clock or "00:00")
        end = datetime.combine(date.fromisoformat(day), at, at.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise FormError("Write an end as a date such as 2030-01-31, and a time as 17:00.") from None
    if end.year == date.max.year:
        raise FormError("That end is too far away. For no end, leave it empty.")
    if end <= datetime.now(UTC):
        raise FormError(f"The end {end.date()} {end:%H:%M} UTC has passed. Choose a later one.")
    return end


def end_fields(name: str, end: datetime) -> list[tuple[str, str]]:
    """Returns the form fields from which `read_end` reads this instant."""
    clock = end.strftime("%H:%M:%S" if end.second else "%H:%M")
    return [
        (f"end_date.{name}", end.date().isoformat()),
        (f"end_time.{name}", "" if clock == "00:00" else clock),
    ]
