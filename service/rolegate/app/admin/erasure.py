"""The RPC that erases a person. It adds what the policy says to what the store reports."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic

from rolegate.analysis.subjects import loses_last_owner
from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.common.text import printable
from rolegate.decision.policy import Policy
from rolegate.decision.roster import for_good, role_ends
from rolegate.decision.workspace import Workspace
from rolegate.model import addresses, limits, names
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.people import EVERYWHERE, HASH_PREFIX
from rolegate.model.problems import InvalidPolicy
from rolegate.store.erasure import steps, survey
from rolegate.store.erasure.person import Aliases, Person
from rolegate.store.erasure.survey import Leftover
from rolegate.store.files.folder import read_text
from rolegate.store.source import RuleSource
from rolegate.store.sql.database import Database
from rolegate.v1 import erasure_pb2 as pb

_MOST_ALIASES = 100  # emails, and as many names
_LONGEST_TURN = 10.0  # seconds after which a call answers that the erasure is unfinished


class Erasure:
    """`rules` is the source of rules without the directory."""

    def __init__(self, gate: Gate, rules: RuleSource, database: Database | None) -> None:
        self._gate = gate
        self._rules = rules
        self._database = database

    async def ErasePerson(
        self, request: pb.ErasePersonRequest, context: CallContext
    ) -> pb.ErasePersonResponse:
        user, given = _read(request)
        author = context.author(request)
        if self._database is None:
            raise FailedPrecondition("erasure works on a database, and none was given")
        policy = await self._gate.source.refreshed()
        files = await self._rules.refreshed() if self._rules.kind == "files" else None

        if request.dry_run:
            report = await steps.preview(self._database, user, given)
        else:
            author = replace(author, revision=files.revision) if files else author
            left = math.inf if context.deadline is None else context.deadline - monotonic()
            seconds = min(_LONGEST_TURN, left / 3)
            report = await steps.erase(self._database, author, user, given, seconds)

        response = pb.ErasePersonResponse(
            finished=report.finished, pseudonym=report.person.pseudonym
        )
        if report.stored:
            response.found.CopyFrom(pb.PersonalData(**asdict(report.stored)))
            response.found.MergeFrom(
                await self._gate.in_thread(lambda: _effects(policy, files, user))
            )
        leftovers = [*report.leftovers]
        if files and (request.dry_run or report.finished):
            found = _in_folder(Path(self._rules.name), report.person)
            leftovers[:0] = await self._gate.in_thread(lambda: list(found))
        for place, text in leftovers:
            response.leftovers.add(place=printable(place, 1000), text=printable(text, 500))
        return response


def _read(request: pb.ErasePersonRequest) -> tuple[str, Aliases]:
    user = names.user(request.user)
    # Erasing a hash would hash it again, and so lift the suspensions that are kept under it.
    for prefix in (GROUP_PREFIX, HASH_PREFIX):
        if user.startswith(prefix):
            raise Malformed(f'{quoted(user)} starts with "{prefix}", but only people are erased')
    if max(len(request.emails), len(request.names)) > _MOST_ALIASES:
        raise Malformed(f"emails or names is over the limit of {_MOST_ALIASES}")
    for email in request.emails:
        if addresses.address(email) is None:
            raise Malformed(f"{quoted(email)} is not an email address")
    for name in request.names:
        if not any(map(str.isalnum, name)) or len(name) > limits.NAME or "@" in name:
            raise Malformed(f"{quoted(name)} is not a name")
    emails = [*filter(None, map(addresses.address, [user, *request.emails]))]
    written = [name.strip() for name in request.names]
    return user, Aliases(emails, written, confirmed=[*emails, *written])


def _effects(policy: Policy, files: Policy | None, user: str) -> pb.PersonalData:
    """Returns the warnings that follow from the policy. `files` is the part that stays."""
    role, ownerless = policy.catalog.admin.owner_role, []

    def is_owner(workspace: Workspace) -> bool:
        ends = role_ends(workspace.holder(user), workspace.groups)
        return for_good(workspace.roles_including(role), ends)

    for name in cancellable(policy.memberships(user) if role else ()):
        if is_owner(policy.workspace(name)) and not (files and is_owner(files.workspace(name))):
            owners, _ = policy.workspace(name).permanent_holders(role)
            if loses_last_owner(policy.directory, name, owners, owners - {user}):
                ownerless.append(name)
    is_out = policy.directory.suspenders(EVERYWHERE, user)
    return pb.PersonalData(
        ownerless_workspaces=ownerless,
        workspaces_by_files=files.memberships(user) if files else (),
        may_enter_by_groups=policy.catalog.groups and not is_out,
    )


def _in_folder(folder: Path, person: Person) -> Iterator[Leftover]:
    """Searches the folder's expectations and comments too."""
    for path in sorted([*folder.glob("*.csv"), *folder.glob("*.toml")]):
        try:
            yield from survey.lines_in(person, str(path), read_text(path))
        except InvalidPolicy:
            yield Leftover(str(path), "this file cannot be read, so it was not searched")
