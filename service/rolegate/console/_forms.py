"""Reads the fields of a form, and says what is wrong with them."""

from typing import Any

from starlette.responses import Response

from rolegate.client.requests import access_number
from rolegate.pages.serving import Form, PageError

REVIEWED_AT = "reviewed_at"  # a field of the review, from which a length such as "a week" counts


async def no_form(_: object, form: Form) -> Response:
    """Answers a post to a page that has no form."""
    raise PageError("bad_request")


class FormError(Exception):
    """A form is filled in wrongly, or is out of date."""

    def __init__(self, sentence: str, status: int = 400) -> None:
        super().__init__(sentence)
        self.status = status


def text(form: Form, field: str) -> str:
    """Returns a field's value, without the spaces that pasting often adds around it."""
    return form.get(field, "").strip()


def required(form: Form, field: str, complaint: str) -> str:
    if not (given := text(form, field)):
        raise FormError(complaint)
    return given


def read_grant(form: Form) -> dict[str, Any]:
    """Returns what a form of grant_parts.html grants or revokes."""
    pattern = required(form, "object", "Type the address or object to grant.")
    fields = {"kind": text(form, "kind"), "object": pattern}
    if form.get("action") == "revoke":
        return fields
    return fields | {"access": access_number(form.get("access", ""))}
