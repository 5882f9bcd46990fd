"""Tells a double click from a reload, on a form whose answer shows a secret only once.

Both send the form again. After a double click the browser has discarded the first answer, and the
secret with it, so the page must make another. After a reload the person may have copied the secret,
so it must stay valid. Only then does the browser have the cookie that came with the first answer.
"""

from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from rolegate.pages.serving import Visit
from rolegate.v1.account_pb2 import ApiKey
from rolegate.v1.invitation_pb2 import Invitation

_COOKIE = "secrets_shown"
_DOUBLE_CLICK = timedelta(seconds=30)
_REMEMBERED = 20


def remember(visit: Visit, response: Response, made: ApiKey | Invitation) -> None:
    """Marks the response as the one that shows the secret of `made`."""
    visit.pages.set_cookie(response, _COOKIE, ".".join([made.id, *_shown(visit)][:_REMEMBERED]))


def was_lost(visit: Visit, made: ApiKey | Invitation) -> bool:
    """Returns whether `made` is moments old, and this browser never got its secret."""
    age = datetime.now(UTC) - made.create_time.ToDatetime(UTC)
    return age <= _DOUBLE_CLICK and made.id not in _shown(visit)


def _shown(visit: Visit) -> list[str]:
    return [*filter(None, visit.pages.cookie(visit.request, _COOKIE).split("."))]
