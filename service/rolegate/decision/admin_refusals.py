"""The sentences that refuse a workspace's admin. Each says what they lack, and so cannot do."""

from datetime import datetime

from rolegate.decision.rights import Right
from rolegate.model import expiry
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Task
from rolegate.model.decision import Refusal
from rolegate.model.names import ANY, quoted
from rolegate.model.objects import ADDRESS

_EVERYTHING = 'every permission to come ("*")'
_TASKS: dict[Task, str] = {
    "view": "see its members and roles",
    "members": "change its members",
    "roles": "change its roles",
    "credentials": "manage its keys and apps",
    "audit": "see its history and decisions",
    "delete": "delete it",
}


def task_closed(catalog: Catalog, task: Task) -> Refusal:
    sentence = f"no role in a {catalog.workspace_noun} can {_TASKS[task]}"
    return Refusal("task_closed", f'{sentence}, since the catalog\'s [admin] has no "{task}"')


def shared_by_all(catalog: Catalog) -> Refusal:
    sentence = f'"*" stands for every {catalog.workspace_noun}, and no role reaches that far'
    return Refusal("beyond_own_access", sentence)


def to_oneself(roles: tuple[str, ...]) -> Refusal:
    sentence = "you cannot give yourself for good what you hold through your sign-in's groups"
    return Refusal("beyond_own_access", sentence, roles)


def person_needed(kind: str) -> Refusal:
    sentence = f"only a person can restore keys and apps, so this {kind} cannot"
    return Refusal("beyond_own_access", sentence)


def last_owner(catalog: Catalog, roles: tuple[str, ...]) -> Refusal:
    noun, owner = catalog.workspace_noun, catalog.admin.owner_role
    sentence = f"this {noun} would have no permanent {owner}; give someone else that role first"
    return Refusal("last_owner", sentence, roles)


def beyond_own_access(lack: Refusal, deed: str) -> Refusal:
    """Extends a refusal that says what the caller lacks with what they therefore cannot do."""
    return lack._replace(
        code="beyond_own_access", sentence=f"{lack.sentence}, so you cannot {deed}"
    )


def not_every_permission(caller: Caller, roles: tuple[str, ...], by_scopes: bool) -> Refusal:
    kind = caller.credential.kind if caller.credential else "token"
    sentence = f"{f'this {kind} does' if by_scopes else 'you do'} not have {_EVERYTHING}"
    return _about(Right(ANY), sentence, roles)


def object_not_held(caller: Caller, roles: tuple[str, ...], right: Right) -> Refusal:
    narrowed = (
        right.kind == ADDRESS and caller.credential and caller.credential.addresses is not None
    )
    holder = f"this {caller.credential.kind}" if narrowed and caller.credential else "you"
    use = "writing" if right.access == WRITE else "reading"
    return _about(right, f"{_object(right)} is not granted to {holder} for {use}", roles)


def held_for_a_time(
    catalog: Catalog, roles: tuple[str, ...], right: Right, until: datetime
) -> Refusal:
    if right.kind:
        what = _object(right)
    else:
        what = _EVERYTHING if right.name == ANY else f'"{catalog.permissions[right.name]}"'
    return _about(right, f"you have {what} only until {expiry.written(until)}", roles)


def _object(right: Right) -> str:
    return f"the {right.kind} {right.name if right.kind == ADDRESS else quoted(right.name)}"


def _about(right: Right, sentence: str, roles: tuple[str, ...]) -> Refusal:
    refusal = Refusal("beyond_own_access", sentence, roles, access=right.access)
    if right.kind == ADDRESS:
        return refusal._replace(address=right.name)
    if right.kind:
        return refusal._replace(kind=right.kind, object=right.name)
    return refusal._replace(permission=right.name, missing=(right.name,))
