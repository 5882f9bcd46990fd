"""Puts the service's answers into words for admins who never see a policy file."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.common import plain_words
from rolegate.common.arguments import visible
from rolegate.common.plain_words import argument as argument
from rolegate.common.rule_lines import split_line
from rolegate.console._refusal_words import advice as advice
from rolegate.console._refusal_words import has_steps as has_steps
from rolegate.console._refusal_words import reason as reason
from rolegate.console._refusal_words import sentence as sentence
from rolegate.v1 import admin_pb2, common_pb2, policy_pb2, suspension_pb2, workspace_pb2

_ObjectKinds = Iterable[workspace_pb2.ObjectKind]

GROUP, ROLE = "group:", "role:"
WRITE = common_pb2.ACCESS_WRITE
ASSERTED = common_pb2.GROUP_SOURCE_ASSERTED
SUSPENDERS = {
    suspension_pb2.SUSPENSION_SOURCE_OPERATOR: "the operator",
    suspension_pb2.SUSPENSION_SOURCE_ADMIN: "an admin",
    suspension_pb2.SUSPENSION_SOURCE_SCIM: "the identity provider",
}
_LIFTERS = {
    suspension_pb2.SUSPENSION_SOURCE_OPERATOR: "Only the operator can lift this.",
    suspension_pb2.SUSPENSION_SOURCE_ADMIN: "Lifting this takes more access than you have.",
    suspension_pb2.SUSPENSION_SOURCE_SCIM: "To lift this, activate them at the identity provider.",
}
_BADGES = {
    ("suspension", True): ("Suspended", "bad"),
    ("suspension", False): ("Lifted", "good"),
    ("invitation", True): ("Invited", "good"),
    ("invitation", False): ("Ended", ""),
    ("invitation_accepted", True): ("Accepted", "good"),
    ("erased", True): ("Erased", ""),
    ("scim_disconnected", True): ("Ended", ""),
    ("call_approved", True): ("Approved", "good"),
    ("call_denied", True): ("Denied", "bad"),
}
_VERDICTS = {"call_approved": "approval of ", "call_denied": "denial of "}  # how their words start
_NAMING_USER = {"suspension", "in_group", "profile", "invitation", "invitation_accepted", "erased"}
_NAMING_USER |= set(_VERDICTS)
_ACCESS = {"read": "read", "write": "read and write"}
KINDS = {
    "tool": policy_pb2.KIND_TOOL,
    "prompt": policy_pb2.KIND_PROMPT,
    "resource": policy_pb2.KIND_RESOURCE,
    "permission": policy_pb2.KIND_PERMISSION,
}
_KIND_NAMES = {number: name for name, number in KINDS.items()}
_USER = "{user}"
_RANGE = re.compile(r"(-?[0-9]+(?:\.[0-9]+)?)\.\.(-?[0-9]+(?:\.[0-9]+)?)").fullmatch
_END = re.compile(r"(?<=until )\d{4}-\d\d-\d\dT[\d:.]{8,15}(Z|\+00:00)")
_AN_ADDRESS = "One address, or *@domain for a whole domain."
_A_PATH = "One path, or {}/** for all below a folder. {{user}} stands for each person's own id."
HOW_TO_WRITE = {  # a grant's pattern, for each type of object
    "address": _AN_ADDRESS,
    "address-list": _AN_ADDRESS,
    "path": _A_PATH.format("/folder"),
    "macos-path": _A_PATH.format("/folder"),
    "file-uri": _A_PATH.format("/folder"),
    "windows-path": _A_PATH.format("C:/folder"),
    "relative-path": _A_PATH.format("folder"),
    "name": "One name, or name/* for all below it. {user} stands for each person's own id.",
    "url": "Such as https://host or https://*.host.",
    "number": "One number, or a range such as 0..500, in which both ends count.",
}
GROUP_SOURCES = {
    common_pb2.GROUP_SOURCE_RULE: "an admin",
    common_pb2.GROUP_SOURCE_SCIM: "the identity provider",
    common_pb2.GROUP_SOURCE_SIGN_IN: "their sign-in",
    common_pb2.GROUP_SOURCE_ASSERTED: "your present sign-in",
}
_SENDERS = {
    "admin": "with the admin token",
    "account": "through the application",
    "embedded": "through the application",
    "cli": "on the command line",
    "scim": "by the identity provider",
    "rolegate": "by rolegate, since the owner had stopped being a member",
}


def plain(text: str) -> str:
    """Writes the ends in a text of the history as the pages do, and not as a policy file does."""
    with suppress(ValueError):  # a key's name may only look like one
        text = _END.sub(lambda end: plain_words.moment(datetime.fromisoformat(end[0])), text)
    return text


def access(number: common_pb2.Access.ValueType) -> str:
    return _ACCESS[access_word(number)]


def access_word(number: common_pb2.Access.ValueType) -> str:
    return common_pb2.Access.Name(number).removeprefix("ACCESS_").lower()


def kind(number: policy_pb2.Kind.ValueType) -> str:
    """Returns "tool", "prompt", "resource" or "permission"."""
    return _KIND_NAMES.get(number, "tool")


def time_of(message: Any, field: str) -> datetime | None:
    time: datetime = getattr(message, field).ToDatetime(UTC)
    return time if message.HasField(field) else None


def has_passed(time: Timestamp) -> bool:
    return time.ToDatetime(UTC) <= datetime.now(UTC)


def author(entry: Any) -> str:
    """How a change in the history was made, unless its `actor` made it themselves."""
    if credential := entry.actor_key_id or entry.actor_app:
        return f"with the {'key' if entry.actor_key_id else 'app'} {credential}"
    return "" if entry.on_behalf else _SENDERS.get(entry.caller, "")


def short(name: str, most: int = 48) -> str:
    """Shortens a name in the middle, since similar long names mostly differ at their ends."""
    return name if len(name) <= most else f"{name[: most * 2 // 3]}…{name[-(most // 3) :]}"


def labels_of(permissions: Iterable[policy_pb2.Permission]) -> dict[str, str]:
    return {permission.name: permission.label for permission in permissions}


def rule(line: str, labels: Mapping[str, str], kinds: _ObjectKinds = ()) -> str:
    """A line of a policy file or of the history. `labels` name the permissions."""
    match split_line(line):
        case ["p", role, _, permission] if role.startswith(ROLE):
            label = labels.get(permission, permission)
            held = "every permission" if permission == "*" else f"the permission “{label}”"
            return f"{plain_words.subject(role)} has {held}"
        case ["p", holder, _, pattern, "read" | "write" as how]:
            return f"{plain_words.subject(holder)} may {_ACCESS[how]} {target('address', pattern)}"
        case ["p", holder, _, of_kind, pattern, "read" | "write" as how]:
            what = target(of_kind, pattern, kinds)
            return f"{plain_words.subject(holder)} may {_ACCESS[how]} {what}"
        case ["g" | "g2", holder, held, _, *end]:
            verb = "is in" if held.startswith(GROUP) else "has"
            verb = "includes" if holder.startswith(ROLE) else verb
            until = "".join(plain(f" until {time}") for time in end)
            return f"{plain_words.subject(holder)} {verb} {plain_words.subject(held)}{until}"
    return plain(line)


def user_in(line: str) -> str:
    """Returns the user whom a line of a policy file is about, or "" if it is about none."""
    match split_line(line):
        case ["p" | "g" | "g2", holder, *_] if not holder.startswith((ROLE, GROUP)):
            return holder
    return ""


def given_by(place: admin_pb2.MemberGroup | admin_pb2.GroupMember) -> str:
    """Returns how the directory puts someone in a group, or "" if only a rule does."""
    sources = (one for one in place.sources if one != common_pb2.GROUP_SOURCE_RULE)
    return " and ".join(GROUP_SOURCES[one] for one in sources)


def by_rule(place: admin_pb2.MemberGroup | admin_pb2.GroupMember) -> bool:
    return common_pb2.GROUP_SOURCE_RULE in place.sources


def own_roles(held: admin_pb2.Member | admin_pb2.Group) -> list[str]:
    return [*held.roles, *(timed.role for timed in held.timed_roles)]


def roles_through(groups: Iterable[admin_pb2.MemberGroup]) -> list[str]:
    return sorted({role for group in groups for role in group.roles})


def has_only_rules(entry: admin_pb2.HistoryEntry) -> bool:
    return {*entry.added_types, *entry.removed_types} <= {"rule"}


def needs_subject(entry: admin_pb2.HistoryEntry) -> bool:
    """Returns whether the entry's lines leave out whom it is about, or that person's name."""
    if not entry.user or has_only_rules(entry):
        return False
    others = {*entry.added_types, *entry.removed_types} - _NAMING_USER
    return bool(others or entry.profile.display_name or entry.profile.email)


def credentials_in(entry: admin_pb2.HistoryEntry, most: int) -> list[admin_pb2.HistorySubject]:
    """Returns the keys and apps that an entry's first items are about, but do not name."""
    items = chain(
        zip(entry.added_types[:most], entry.added_subjects, strict=False),
        zip(entry.removed_types[:most], entry.removed_subjects, strict=False),
    )
    unnamed = (one for type_name, one in items if one.credential_name and type_name != "key")
    return list({one.key_id or one.app: one for one in unnamed}.values())


def badge(type_name: str, added: bool) -> tuple[str, str]:
    """Returns the word and the colour for an item of the history that has this type."""
    usual = ("Added", "good") if added else ("Removed", "bad")
    return _BADGES.get((type_name, added), usual)


def event(
    line: str, type_name: str, added: bool, labels: Mapping[str, str], kinds: _ObjectKinds = ()
) -> str:
    """Returns an item of a history that was listed with `plain_words`, as the pages show it."""
    if type_name == "suspension":  # its reason is someone's own text
        return line if added else line.replace(" is suspended", " was suspended", 1)
    if type_name in _VERDICTS:  # the rest is a model's text, and the badge says the verdict
        return visible(line.removeprefix(_VERDICTS[type_name]))
    return rule(line, labels, kinds) if type_name in ("rule", "text") else line


def who_lifts(source: suspension_pb2.SuspensionSource.ValueType) -> str:
    """Returns what to tell a viewer who cannot lift a suspension themselves."""
    return _LIFTERS[source]


def is_erased(user: str) -> bool:
    return user.startswith("erased:")


def about_workspace(workspace: workspace_pb2.Workspace) -> str:
    count = workspace.member_count
    return f"{count:,} member{'s' * (count != 1)}{', suspended' * workspace.suspended}"


def may_be_person(subject: str) -> bool:
    return bool(subject) and not subject.startswith(ROLE)


def target(of_kind: str, pattern: str, kinds: _ObjectKinds = ()) -> str:
    written = pattern if of_kind == "address" else f"the {of_kind} {pattern}"
    return phrase(of_kind, pattern, kinds) or written + about_user(pattern)


def phrase(of_kind: str, pattern: str, kinds: _ObjectKinds) -> str:
    """Returns words to show in place of a grant's pattern, or "" if it reads best as it is."""
    if pattern == "*":
        return f"every {of_kind}"
    if pattern == _USER:
        return f"their own id as the {of_kind}"
    ends = _RANGE(pattern)
    if ends and not any(one.name == of_kind and one.type != "number" for one in kinds):
        return f"any {of_kind} from {ends[1]} to {ends[2]}"
    return ""


def about_user(pattern: str) -> str:
    return f" (with their own id for {_USER})" if _USER in pattern else ""


def conditions(entry: Any, labels: Mapping[str, str]) -> list[str]:
    """Returns a sentence for the limits of a tool, and one for its approval, if it has them."""
    sentences = []
    if entry.limits:
        sentences.append(f"Each person's calls are limited to {plain_words.rates(entry.limits)}.")
    if entry.HasField("approval"):
        by = plain_words.permissions(entry.approval.by, labels)
        over = " or ".join(
            f"{argument(one.selector)} over {one.most}" for one in entry.approval.over
        )
        calls = f"A call with {over}" if over else "Every call"
        sentences.append(f"{calls} needs approval from another person who has {by}.")
    return sentences
