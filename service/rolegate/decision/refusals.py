"""The sentences of refusals. A model reads them, so each says enough to explain and stop."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache

from rolegate.common import plain_words
from rolegate.common.text import printable
from rolegate.decision.directory import Scope
from rolegate.decision.rights import Right
from rolegate.model import limits
from rolegate.model.addresses import READ, WRITE
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.callers import Caller
from rolegate.model.catalog import TASK_WORDS, Catalog, Entry, Kind, Task
from rolegate.model.decision import Obstacle, Refusal, RefusalCode
from rolegate.model.names import ANY, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.people import SUSPENDER_NAMES, Suspender
from rolegate.model.request import ObjectAccess, Use

MOST_NAMED = 3  # grants that a refusal names, to say how far they go

INVALID_TOKEN = Refusal("invalid_token", "this key or token is unknown, expired or revoked")
APP_NOT_APPROVED = Refusal(
    "app_not_approved", "you have not approved this app, or the approval has ended"
)


def workspace_not_allowed(catalog: Catalog, caller: Caller) -> Refusal:
    sentence = f"this {_credential(caller)} may not be used in this {catalog.workspace_noun}"
    return Refusal("workspace_not_allowed", sentence)


def on_hold(catalog: Catalog, caller: Caller) -> Refusal:
    sentence = (
        f"this {'key' if caller.rejected else 'app'} is on hold, since its owner stopped being a "
        f"member of the {catalog.workspace_noun}; once they are one again, they or an admin can "
        "restore it"
    )
    return Refusal("invalid_token" if caller.rejected else "workspace_not_allowed", sentence)


def suspended(catalog: Catalog, scope: Scope) -> Refusal:
    """Leaves out the reason, which is a note among admins."""
    what = {
        "everywhere": "your access",
        "workspace": f"this {catalog.workspace_noun}",
        "person": f"your access to this {catalog.workspace_noun}",
    }[scope]
    return Refusal("suspended", f"{what} is suspended")


def unknown_tool(kind: Kind, name: str) -> Refusal:
    return Refusal("unknown_tool", f"there is no {kind} named {quoted(name)}")


def tool_disabled(entry: Entry) -> Refusal:
    sentence = f"{quoted(entry.name)} is switched off for everyone: {entry.disabled}"
    return Refusal("tool_disabled", sentence)


def not_a_member(catalog: Catalog) -> Refusal:
    return Refusal("not_a_member", f"you are not a member of this {catalog.workspace_noun}")


def missing_permission(catalog: Catalog, roles: tuple[str, ...], missing: Sequence[str]) -> Refusal:
    label = catalog.permissions[missing[0]]
    return _missing_permission(catalog.workspace_noun, roles, tuple(missing), label)


@lru_cache(maxsize=4096)
def _missing_permission(
    noun: str, roles: tuple[str, ...], missing: tuple[str, ...], label: str
) -> Refusal:
    verb = "does" if len(roles) == 1 else "do"
    sentence = f'{_your_roles(noun, roles)}, which {verb} not include "{label}"'
    return Refusal("missing_permission", sentence, roles, missing[0], missing)


def missing_scope(
    catalog: Catalog, caller: Caller, roles: tuple[str, ...], missing: Sequence[str]
) -> Refusal:
    held = _which_includes(catalog, roles, missing[0])
    sentence = f"{held}, but this {_credential(caller)} does not"
    return Refusal("missing_scope", sentence, roles, missing[0], tuple(missing))


def arguments_wanted(entry: Entry) -> Refusal:
    """Asks a front end that pruned the arguments to send them."""
    sentence = "the check needs the arguments that the catalog binds"
    is_object = entry.objects or entry.approval
    return _asking("object_required" if is_object else "address_required", sentence, (), entry)


def all_arguments_wanted(roles: tuple[str, ...], entry: Entry) -> Refusal:
    sentence = (
        f"a call of {quoted(entry.name)} may need approval, so this front end must send all of its "
        "arguments, or may need a newer rolegate client"
    )
    return _asking("object_required", sentence, roles, entry)


def required(roles: tuple[str, ...], entry: Entry, absent: Sequence[Use]) -> Refusal:
    first, arguments = absent[0], [*dict.fromkeys(f'"{use.argument}"' for use in absent)]
    if first.flaw == "unstated":
        sentence = (
            f"this front end did not say what the call holds for {_listed(arguments)}, "
            "so it must send the arguments, or may need a newer rolegate client"
        )
    elif len(arguments) == 1:
        sentence = f"the argument {arguments[0]} must name {_one(first.kind)}"
    else:
        what = _one(first.kind if all(use.kind == first.kind for use in absent) else "object")
        sentence = f"the arguments {_listed(arguments)} must each name {what}"
    code: RefusalCode = "object_required" if first.selected else "address_required"
    return _asking(code, sentence, roles, entry)


def _asking(code: RefusalCode, sentence: str, roles: tuple[str, ...], entry: Entry) -> Refusal:
    bound = tuple(argument for argument, _ in entry.addresses)
    refusal = Refusal(code, sentence, roles, arguments=bound, selectors=entry.selectors)
    return refusal._replace(all_arguments=True) if entry.approval else refusal


def invalid(roles: tuple[str, ...], use: Use) -> Refusal:
    arguments = (use.argument,) if use.argument else ()
    if use.kind == ADDRESS:
        return Refusal("invalid_address", flaw_in(use), roles, arguments=arguments)
    return Refusal("invalid_object", flaw_in(use), roles, arguments=arguments, kind=use.kind)


def flaw_in(use: Use) -> str:
    """Says why an argument is not a valid address or object."""
    where = f'the argument "{use.argument}"' if use.argument else f"a resolved {use.kind}"
    if use.flaw == "twin":
        return f"the key {quoted(str(use.given))} could be mistaken for another in the call"
    if use.flaw == "too many":
        most = limits.OBJECTS if use.selected else limits.ADDRESSES
        return f"{where} takes the call over the limit of {most:,} values"
    if use.flaw == "misshapen":
        return f"the call does not have the shape of {where}; JSON inside a string is not read"
    if use.flaw == "empty":
        return f"{where} is empty; leave it out instead"
    if isinstance(use.given, float | int) and use.type.family == "number":
        return f"{where} is not {use.type.described}"
    if isinstance(use.given, str):
        return f"{where} holds {quoted(use.given)}, which is not {use.type.described}"
    several = "addresses" if use.kind == ADDRESS else "them"
    return f"{where} must be {_one(use.kind)} or a list of {several}"


def not_granted(
    catalog: Catalog,
    caller: Caller,
    roles: tuple[str, ...],
    entry: Entry,
    use: Use,
    obstacle: Obstacle,
    extent: Sequence[str] = (),
) -> Refusal:
    """`extent` has some of the caller's ranges or own patterns that give the needed access."""
    kind, value, access = use.kind, use.value or "", use.access
    is_bare = use.type.family in ("address", "number")
    what = f"the {kind} {printable(value, 80) if is_bare else quoted(value)}"
    if obstacle == "not on the allowlist":
        sentence = f"this {_credential(caller)} may not use {what}"
    elif obstacle == "read only":
        sentence = f"{what} is granted to you for reading only"
    elif obstacle == "not granted below":
        to = "writing" if access == WRITE else "reading"
        sentence = f"this call reaches all below {what}, which is not granted to you for {to}"
    elif obstacle == "protected":
        protections, pattern = use.type.protections, use.protection
        if pattern != value:
            how = "could reach"
            if protections and pattern in protections.over(value):
                how = "is in" if ANY in pattern else "could be read as"
            what += f" {how} {quoted(pattern)}, which"
        sentence = f"{what} is protected, and needs a grant of its own"
    elif obstacle == "own files":
        sentence = f"{what} could reach rolegate's own files, which no grant opens"
    else:
        sentence = f"{what} is not granted to you{' for reading' if access == READ else ''}"
    if extent:
        sentence += f"; {_how_far(use, extent)}"
    permission = entry.requires[0] if entry.requires else ""
    if permission:
        sentence = f"{_which_includes(catalog, roles, permission)}, but {sentence}"
    at = (use.argument,) if use.argument else ()
    if kind == ADDRESS:
        return Refusal("address_not_granted", sentence, roles, permission, (), value, access, at)
    return Refusal(
        "object_not_granted", sentence, roles, permission, (), "", access, at, (), kind, value
    )


def _how_far(use: Use, extent: Sequence[str]) -> str:
    if use.type.family != "number":
        return f"your own is {_listed([*map(quoted, extent[:MOST_NAMED])], 'or')}"
    ranges = [pattern.replace("..", " to ") for pattern in extent[:MOST_NAMED]]
    return f"you may use {_listed(ranges + ['other ranges'] * (len(extent) > MOST_NAMED), 'or')}"


def approval_required(
    catalog: Catalog,
    roles: tuple[str, ...],
    tool: str,
    rule: ApprovalRule,
    arguments: Mapping[str, object],
) -> Refusal:
    which = f"each call of {quoted(tool)}"
    if over := next((one for one in rule.over if rule.is_over(one, arguments)), None):
        verb = "adds up to" if any(step.lists for step in over.steps) else "is"
        within = f'"{over.selector}" {verb} a number from 0 to {over.most}'
        which = f"a call of {quoted(tool)} unless {within}"
    labels = _listed([f'"{catalog.permissions[permission]}"' for permission in rule.by])
    sentence = f"another person who has {labels} must approve {which}"
    return Refusal("approval_required", sentence, roles, rule.by[0])


def confirmation_required(roles: tuple[str, ...], entry: Entry, uses: Sequence[Use]) -> Refusal:
    sentence = f"the person must confirm each call of {quoted(entry.name)}"
    objects = dict.fromkeys(ObjectAccess(use.kind, use.value or "", use.access) for use in uses)
    return Refusal("confirmation_required", sentence, roles, objects=tuple(objects))


def _one(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeio' else 'a'} {noun}"


def _credential(caller: Caller) -> str:
    return caller.credential.kind if caller.credential else "token"


def _which_includes(catalog: Catalog, roles: tuple[str, ...], permission: str) -> str:
    verb = "includes" if len(roles) == 1 else "include"
    label = catalog.permissions[permission]
    return f'{_your_roles(catalog.workspace_noun, roles)}, which {verb} "{label}"'


def _your_roles(noun: str, roles: tuple[str, ...]) -> str:
    if len(roles) == 1:
        return f"your role in this {noun} is {roles[0]}"
    return f"your roles in this {noun} are {_listed(roles)}"


def _listed(words: Sequence[str], last: str = "and") -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {last} {words[-1]}"


# For a workspace's admin. Each sentence says what they lack, and so cannot do.

_EVERYTHING = "every permission to come"


def task_closed(catalog: Catalog, task: Task) -> Refusal:
    sentence = f"no role in a {catalog.workspace_noun} can {TASK_WORDS[task]}"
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


ONLY_A_PERSON_LEAVES = Refusal(
    "beyond_own_access", "only the person can leave, and not a key, an app or a token with scopes"
)


def not_own_suspension(source: Suspender) -> Refusal:
    sentence = f"you cannot lift a suspension that {SUSPENDER_NAMES[source]} made"
    return Refusal("beyond_own_access", sentence)


def last_owner(catalog: Catalog, roles: tuple[str, ...]) -> Refusal:
    noun, owner = catalog.workspace_noun, catalog.admin.owner_role
    sentence = f"this {noun} would have no permanent {owner}; give someone else that role first"
    return Refusal("last_owner", sentence, roles)


def beyond_own_access(lack: Refusal, action: str) -> Refusal:
    """Extends a refusal that says what the caller lacks with what they therefore cannot do."""
    sentence = f"{lack.sentence}, so you cannot {action}"
    return lack._replace(code="beyond_own_access", sentence=sentence)


def not_every_permission(caller: Caller, roles: tuple[str, ...], by_scopes: bool) -> Refusal:
    who_does = f"this {_credential(caller)} does" if by_scopes else "you do"
    return _about(Right(ANY), f"{who_does} not have {_EVERYTHING}", roles)


def object_not_held(caller: Caller, roles: tuple[str, ...], right: Right) -> Refusal:
    has_allowlist = caller.credential and caller.credential.addresses is not None
    holder = f"this {_credential(caller)}" if has_allowlist and right.kind == ADDRESS else "you"
    use = "writing" if right.access == WRITE else "reading"
    return _about(right, f"{_object(right)} is not granted to {holder} for {use}", roles)


def held_for_a_time(
    catalog: Catalog, roles: tuple[str, ...], right: Right, until: datetime
) -> Refusal:
    if right.kind:
        what = _object(right)
    else:
        what = _EVERYTHING if right.name == ANY else f'"{catalog.permissions[right.name]}"'
    return _about(right, f"you have {what} only until {plain_words.moment(until)}", roles)


def _object(right: Right) -> str:
    return f"the {right.kind} {right.name if right.kind == ADDRESS else quoted(right.name)}"


def _about(right: Right, sentence: str, roles: tuple[str, ...]) -> Refusal:
    refusal = Refusal("beyond_own_access", sentence, roles, access=right.access)
    if right.kind == ADDRESS:
        return refusal._replace(address=right.name)
    if right.kind:
        return refusal._replace(kind=right.kind, object=right.name)
    return refusal._replace(permission=right.name, missing=(right.name,))
