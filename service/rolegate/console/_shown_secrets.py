"""Tells a double click from a reload, on a form whose answer shows a secret only once.

Both send the form again. After a double click the browser has discarded the first answer, and the
secret with it, so the page must make another. After a reload the person may have copied the secret,
so it must stay valid. Only then does the browser have the cookie that came with the first answer.
"""

from datetime import UTC, datetime, timedelta

from starlette.responses import RedirectResponse, Response

from rolegate.pages.serving import HEADERS, Visit
from rolegate.v1.account_pb2 import ApiKey
from rolegate.v1.invitation_pb2 import Invitation

_COOKIE = "secrets_shown"
_DOUBLE_CLICK = timedelta(seconds=30)
_REMEMBERED = 20
_RESENT = "resent"  # a field of the query


def remember(visit: Visit, response: Response, made: ApiKey | Invitation) -> None:
    """Marks the response as the one that shows the secret of `made`."""
    visit.pages.set_cookie(response, _COOKIE, ".".join([made.id, *_shown(visit)][:_REMEMBERED]))


def was_lost(visit: Visit, made: ApiKey | Invitation) -> bool:
    """Returns whether `made` is moments old, and this browser never got its secret."""
    age = datetime.now(UTC) - made.create_time.ToDatetime(UTC)
    return age <= _DOUBLE_CLICK and made.id not in _shown(visit)


def ask_to_resend(visit: Visit, made: ApiKey | Invitation) -> Response | None:
    """Returns a redirect that has the browser send the form once more, or None if it just has.

    The first click can be served after the second, as by a slower replica. It must not then replace
    the secret that the person is looking at. A browser follows only the answer that it waits for.
    """
    if visit.request.query_params.get(_RESENT) == made.id:
        return None
    query = visit.request.url.include_query_params(**{_RESENT: made.id}).query
    return RedirectResponse(f"?{query}", 307, HEADERS)


def _shown(visit: Visit) -> list[str]:
    return [*filter(None, visit.pages.cookie(visit.request, _COOKIE).split("."))]
