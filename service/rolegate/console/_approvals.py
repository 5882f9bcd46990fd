"""The Approvals page, on which a second person approves or denies the calls that wait.

It needs no admin task. The service lists only the calls that the person may decide, and their own.
"""

import re

from markupsafe import Markup, escape
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.common.arguments import shown_arguments, visible
from rolegate.console import _words
from rolegate.console._forms import STATUSES, text
from rolegate.console._screen import PAGE, Screen
from rolegate.pages.serving import Form, PageError
from rolegate.v1.waiting_call_pb2 import ListWaitingCallsResponse

_ESCAPE_OR_QUOTE = re.compile(r'((?:\\u[0-9a-f]{4})++|\\.|")')


class ApprovalsPage:
    async def show(self, screen: Screen, status: int = 200, typed: Form | None = None) -> Response:
        paging = screen.paging()
        listed = await screen.search("ListWaitingCalls", page_size=PAGE, page_token=paging.token)
        return screen.render(
            "approvals.html",
            status,
            calls=paging.note(listed or ListWaitingCallsResponse()).calls,
            paging=paging,
            typed=typed or Form(),
            labels=await screen.labels(),
            arguments_of=shown_arguments,
            visible=visible,
            marked=_marked,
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
            screen.error = _words.sentence(str(error))
            return await self.show(screen, STATUSES[error.code], form)
        return screen.done(screen.url("approvals"), notice)


def _marked(json_text: str) -> Markup:
    """Makes the escapes stand out, and keeps right-to-left text from leaving its string."""
    parts, in_string = [], False
    for part in _ESCAPE_OR_QUOTE.split(json_text):
        if part == '"':
            in_string = not in_string
            parts.append(Markup('"<bdi dir="ltr">') if in_string else Markup('</bdi>"'))
        elif part.startswith("\\u"):
            parts.append(Markup("<mark>{}</mark>").format(part))
        elif part.startswith("\\"):
            end = "\n" if part == "\\n" else ""
            parts.append(Markup('<mark class="escape">{}</mark>{}').format(part, end))
        else:
            parts.append(escape(part))
    return Markup().join(parts)
