"""Words the history's events for a workspace's admins, who never see a policy file."""

from collections.abc import Iterator, Mapping

from rolegate.common import durations, plain_words
from rolegate.model import events, people, scim
from rolegate.model.addresses import WRITE
from rolegate.model.catalog import TASK_WORDS
from rolegate.model.invitations import Invitation, InvitationAccepted
from rolegate.model.names import ANY, quoted
from rolegate.model.objects import ADDRESS

PLAIN_SOURCES = {"scim": "the identity provider", "sign_in": "their sign-in"}
_Credential = events.Key | events.App | events.TokensIssued


def words(event: events.Event, labels: Mapping[str, str], *, redacted: bool) -> str:
    """Like `events.words`, and the same for a rule. `labels` name the permissions."""
    if isinstance(event, _Credential):
        limits = ", ".join(_limits(event, labels, redacted)) or "all that the role allows"
        return f"{_title(event)}: {limits}"
    if isinstance(event, events.CatalogEvent):
        return _of_catalog(event, labels)
    match event:
        case events.TokensRevoked():
            return f"a sign-in of the app {event.app}: {event.reason}"
        case events.InvalidRow():
            return "a rule that was not valid, and gave nothing"
        case Invitation():
            to, end = event.user or event.email, plain_words.moment(event.expire_time)
            return f"an invitation for {to}, open until {end}: {'; '.join(_offered(event))}"
        case InvitationAccepted():
            return f"{event.user} accepted an invitation"
        case people.InGroup():
            end = f", until {plain_words.moment(event.until)}" if event.until else ""
            return (
                f"{event.user} is in the group {event.group} by {PLAIN_SOURCES[event.source]}{end}"
            )
        case people.ManagedGroup():
            return f"the identity provider manages the group {event.group}"
        case scim.ScimToken():
            name = quoted(event.name) if event.name else event.id
            return f"the identity provider's token {name}, for {event.allowed_ids()}"
        case scim.ScimTokenRotated():
            return f"a new secret for the identity provider's token {event.id}"
        case scim.ScimDisconnected():
            return "the identity provider is disconnected"
    return events.words(event, redacted=redacted)


def _title(event: _Credential) -> str:
    if isinstance(event, events.TokensIssued):
        return f"a sign-in of the app {event.app}"
    what = (
        f"key {quoted(event.name)} ({event.id})"
        if isinstance(event, events.Key)
        else f"app {event.id}"
    )
    return f"the {what}{', on hold' * event.held}"


def _limits(event: _Credential, labels: Mapping[str, str], redacted: bool) -> Iterator[str]:
    limits = event.restrictions
    if limits.scopes is not None:
        named = plain_words.permissions(sorted(limits.scopes), labels)
        yield f"only {named or 'what needs no permission'}"
    if limits.addresses is not None:
        if redacted and event.has_private_allowlist:
            yield "only for some addresses"
        else:
            listed = " and ".join(_granted(ADDRESS, one) for one in sorted(limits.addresses))
            yield f"only for {listed}" if listed else "for no address"
    if limits.expire_time:
        yield f"until {plain_words.moment(limits.expire_time)}"


def _offered(invitation: Invitation) -> Iterator[str]:
    for what, assignments in (("role", invitation.roles), ("group", invitation.groups)):
        for name, end in assignments:
            yield f"the {what} {name}" + (f" until {plain_words.moment(end)}" if end else "")
    for kind, pattern, access in invitation.grants:
        yield f"{_granted(kind, pattern)}, to read{' and write' * (access == WRITE)}"


def _granted(kind: str, pattern: str) -> str:
    if pattern == ANY:
        return f"every {kind}"
    return pattern if kind == ADDRESS else f"the {kind} {pattern}"


def _of_catalog(event: events.CatalogEvent, labels: Mapping[str, str]) -> str:
    match event:
        case events.NewCatalog():
            return "new settings for the tools and permissions"
        case events.Permission():
            return f"the permission “{event.label}”{', which only reads' * event.read_only}"
        case events.RenamedPermission():
            return f"the permission {plain_words.permission(event.new, labels)} has a new id"
        case events.ObjectKind():
            return f"objects of the kind {event.kind}"
        case events.AdminTask():
            needed = plain_words.permission(event.permission, labels)
            return f"a workspace's admin needs {needed} to {TASK_WORDS.get(event.task, event.task)}"
        case events.MaxKeyAge() if age := durations.parse(event.age):
            return f"a new key lasts at most {durations.in_words(age)}"
        case events.CatalogEntry():
            return f"the {event.kind} {event.name} {'; '.join(_needs(event, labels))}"
        case events.Disabled():
            return f"the {event.kind} {event.name} is switched off: {event.reason}"
        case events.Limit():
            return f"the {event.kind} {event.name} is limited to {plain_words.rates([event.rate])}"
        case events.ApprovalNeeded():
            over = " or ".join(
                f"{plain_words.argument(at)} is over {most}" for at, most in event.over
            )
            by = f"someone who has {plain_words.permissions(event.by, labels)}"
            return (
                f"the {event.kind} {event.name} needs approval from {by}{over and f', if {over}'}"
            )
    return event.words()


def _needs(entry: events.CatalogEntry, labels: Mapping[str, str]) -> Iterator[str]:
    yield f"requires {plain_words.permissions(entry.requires, labels) or 'no permission'}"
    for argument, access in entry.addresses:
        yield f"{argument} names an address to {access}"
    for selector, kind, access, depth in entry.objects:
        below = {"deep": ", with all below it", "shallow": ", but nothing below it"}.get(depth, "")
        yield f"{plain_words.argument(selector)} names the {kind} to {access}{below}"
    if entry.confirm:
        yield "the person confirms each call"
