"""Judges a change without the lock on the rules, so that no other customer waits for that.

The change is first made as a dry run, which reads one moment of the database. Its edit is then
written under the lock, but only if nothing that the dry run read has changed since.
"""

from dataclasses import dataclass, replace
from functools import partial
from time import thread_time

import sqlalchemy as sa

from rolegate.changes.base import Edit, Outcome, Submission
from rolegate.changes.make import make_change
from rolegate.model.callers import Caller
from rolegate.model.errors import Conflict
from rolegate.model.names import ANY
from rolegate.model.people import EVERYWHERE, Suspension
from rolegate.model.rules import Rule
from rolegate.model.selection import Selection
from rolegate.store.credentials import claims
from rolegate.store.sql import directory, revisions
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import DIRECTORY_QUERIES, State, state_in
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import RuleTransaction, begin

_TRIES = 2
_QUICK = 0.2  # seconds of judging, for which other customers can wait


@dataclass(frozen=True, slots=True)
class Judged:
    """An edit that was found to be allowed, and what that verdict rests on."""

    edit: Edit
    caller: Caller | None
    read: Selection
    row_ids: dict[Rule, int]
    rules: State
    directory: State
    seconds: float  # of processor time, which a busy machine does not stretch


async def make(database: Database, author: Author, submission: Submission) -> Outcome:
    """Does what `make_change` does.

    A change that is overtaken twice is judged under the lock, unless it is a customer's slow one.
    """
    is_slow = True
    for _ in range(_TRIES):
        judged = await database.read(lambda c: judge(c, author, submission), rules=True)
        if isinstance(judged, Outcome):
            return judged
        write = partial(commit, author=author, submission=submission, judged=judged)
        if outcome := await database.write(write, Lock.RULES):
            return outcome
        is_slow &= judged.seconds > _QUICK  # one try alone may have met a garbage collection
        edit = judged.edit
    # Nobody may make themselves irremovable. Those on a list can still be removed one at a time.
    removes_one_person = edit.only_removes_people and len(edit.revoked_users) == 1
    if submission.on_behalf_of and is_slow and not removes_one_person:
        raise Conflict("the rules kept changing while this large change was judged; try again")
    return await database.write(lambda c: make_change(begin(c, author), submission), Lock.RULES)


def judge(connection: sa.Connection, author: Author, submission: Submission) -> Judged | Outcome:
    """Needs no lock. Returns the first outcome instead, if the submission is a retry."""
    began, transaction = thread_time(), RuleTransaction(connection, author)
    transaction.require_policy()
    if submission.retry and (outcome := transaction.earlier_outcome(submission.retry)):
        return outcome
    caller = submission.on_behalf_of and claims.look_up(connection, submission.on_behalf_of)
    dry_run = replace(submission, on_behalf_of=caller, retry=None, dry_run=True)
    edit = make_change(transaction, dry_run).edit
    states = state_in(connection), state_in(connection, DIRECTORY_QUERIES)
    seconds = thread_time() - began
    return Judged(edit, caller, transaction.read, transaction.row_ids, *states, seconds)


def commit(
    connection: sa.Connection, author: Author, submission: Submission, judged: Judged
) -> Outcome | None:
    """Needs the lock on the rules. Returns None, and writes nothing, if it was overtaken."""
    transaction, workspace = begin(connection, author), submission.change.workspace
    if submission.retry and (outcome := transaction.earlier_outcome(submission.retry)):
        return outcome
    if submission.if_revision is not None:  # which is about the whole workspace
        judged.read[workspace] = None
    if _rules_differ(connection, workspace, judged):
        return None
    if claimed := submission.on_behalf_of:
        caller = transaction.current(claimed)
        if caller != judged.caller or _directory_differs(connection, workspace, caller, judged):
            return None
    transaction.row_ids = judged.row_ids
    return transaction.commit(workspace, judged.edit, judged.caller, submission.retry)


def _rules_differ(connection: sa.Connection, workspace: str, judged: Judged) -> bool:
    then, state = judged.rules, state_in(connection)
    if state == then:
        return False
    if workspace == ANY or state.layout != then.layout:
        return True
    touched = revisions.touched_since(connection, then.revision, then.stamp)
    return touched is None or ANY in touched or bool(judged.read.affected_by(touched))


def _directory_differs(
    connection: sa.Connection, workspace: str, caller: Caller, judged: Judged
) -> bool:
    """Returns whether the caller's facts have changed, or someone, perhaps an owner, was suspended.

    Whatever else the directory did meanwhile, it could as well have done just after the change. So
    the sign-ins of a large group do not keep overtaking a change to that group.
    """
    then = judged.directory
    if (touched := directory.touched_since(connection, then.revision, then.stamp)) is None:
        return True
    return bool(Selection.for_caller(caller, workspace).affected_by(touched)) or any(
        any(directory.about(connection, Suspension, where, touched.get(where, ())))
        for where in (workspace, EVERYWHERE)
    )
