"""The Why? page, which explains step by step whether a person may make a call."""

from starlette.responses import Response

from rolegate.console import _remedies, _words
from rolegate.console._call import Call, entries_in
from rolegate.console._screen import Screen
from rolegate.v1.workspace_pb2 import Credential

_SUGGESTED = 50


async def why_page(screen: Screen) -> Response:
    matrix = await screen.ask("GetMatrix", page_size=1)
    entries = entries_in(matrix)
    call = Call.read(screen, entries)
    answer, credentials = await call.explain(screen), []
    if answer and "credentials" in screen.access.tasks:
        credentials = (await screen.ask("ListCredentials", user=call.user)).credentials
    failed = [step for step in answer.steps if not step.passed] if answer else []
    remedies = answer.remedies if answer else ()
    return screen.render(
        "why.html",
        people=(await screen.ask("ListMembers", page_size=_SUGGESTED)).members,
        meant=await screen.people_like(call.user),
        entries=entries,
        labels=_words.labels_of(matrix.permissions),
        asked=call,
        credentials={_choice(one): one for one in credentials},
        answer=answer,
        offers=[await _remedies.offer(screen, call, way) for way in remedies],
        lacking=any(step.absent for step in failed),
        unfinished=bool(failed) and all(step.absent for step in failed),
    )


def _choice(one: Credential) -> str:
    return f"key:{one.key_id}" if one.key_id else f"app:{one.app}"
