"""The Approvals page, on which a second person approves or denies the calls that wait.

It needs no admin task. The service lists only the calls that the person may decide, and their own.
"""

import asyncio
import html
import re
from collections.abc import Sequence

from grpc import StatusCode
from markupsafe import Markup
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.common.arguments import shown_arguments, visible
from rolegate.console import _words
from rolegate.console._forms import text
from rolegate.console._review import STATUSES
from rolegate.console._screen import PAGE, Screen
from rolegate.pages.serving import Form, PageError
from rolegate.v1.waiting_call_pb2 import WaitingCall

_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_ESCAPE = re.compile(r"(?:\\u[0-9a-f]{4})++|\\.")


class ApprovalsPage:
    async def show(self, screen: Screen, status: int = 200, typed: Form | None = None) -> Response:
        paging = screen.paging()
        try:
            listed = await screen.search(
                "ListWaitingCalls", page_size=PAGE, page_token=paging.token
            )
        except RolegateError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            return screen.refuse("No call can wait here, since that needs a database.", 404)
        calls = paging.note(listed).calls if listed else []
        return screen.render(
            "approvals.html",
            status,
            calls=calls,
            paging=paging,
            typed=typed or Form(),
            labels=await screen.labels(),
            # In a thread, since in the gateway tool calls share this event loop.
            arguments_of=await asyncio.to_thread(_marked_arguments, calls),
            visible=visible,
        )

    async def submit(self, screen: Screen, form: Form) -> Response:
        if screen.admin.operator:
            return screen.refuse("Only a person can decide a call, and not the admin token.")
        call_id = form.get("id", "")
        try:
            match form.get("action"):
                case "approve":
                    await screen.ask("ApproveCall", id=call_id)
                    notice = "Approved. It runs once, when their agent repeats the call."
                case "deny":
                    await screen.ask("DenyCall", id=call_id, reason=text(form, "reason"))
                    notice = "Denied. Their agent is told when it repeats the call."
                case _:
                    raise PageError("bad_request")
        except RolegateError as error:
            if error.code not in STATUSES:
                raise
            screen.error = _words.sentence(error)
            return await self.show(screen, STATUSES[error.code], form)
        return screen.done(screen.url("approvals"), notice)


def _marked_arguments(calls: Sequence[WaitingCall]) -> dict[str, list[tuple[Markup, Markup]]]:
    return {
        call.id: [
            (_marked(name), _marked(value)) for name, value in shown_arguments(call.arguments_json)
        ]
        for call in calls
    }


def _marked(json_text: str) -> Markup:
    """Makes the escapes stand out, and keeps right-to-left text from leaving its string."""
    markup = _STRING.sub(r'"<bdi dir="ltr">\1</bdi>"', html.escape(json_text, quote=False))
    return Markup(_ESCAPE.sub(_mark, markup))  # noqa: S704


def _mark(escape: re.Match[str]) -> str:
    if escape[0][1] == "u":
        return f"<mark>{escape[0]}</mark>"
    return f'<mark class="escape">{escape[0]}</mark>' + "\n" * (escape[0] == r"\n")
