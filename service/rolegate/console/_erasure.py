"""The page that erases a person. Only the operator's own console has it."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.responses import Response

from rolegate.client import InvalidRequest
from rolegate.console import _words
from rolegate.console._screen import Admin, render
from rolegate.pages.serving import Form, Visit


@dataclass(frozen=True, slots=True)
class ErasurePage:
    admin: Admin

    async def show(self, visit: Visit) -> Response:
        return await self._erase(visit, visit.request.query_params, dry_run=True)

    async def submit(self, visit: Visit, form: Form) -> Response:
        return await self._erase(visit, form, dry_run=False)

    async def _erase(self, visit: Visit, given: Mapping[str, str], *, dry_run: bool) -> Response:
        user, emails, name = (given.get(field, "").strip() for field in ("user", "emails", "name"))
        aliases = {"emails": emails.replace(",", " ").split(), "names": [name] if name else []}
        answer, error = None, ""
        try:
            while user and not (answer and (dry_run or answer.finished)):
                answer = await self.admin.ask("ErasePerson", user=user, dry_run=dry_run, **aliases)
        except InvalidRequest as invalid:
            error = _words.sentence(invalid)
        values = {"person": user, "emails": emails, "name": name, "answer": answer, "error": error}
        return render(visit, "erase.html", 400 if error else 200, **values)
