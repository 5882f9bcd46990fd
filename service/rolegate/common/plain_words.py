"""Names things for a workspace's admins, who never see a policy file or the catalog."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from rolegate.common.selectors import parse


def subject(name: str) -> str:
    """Returns a user's id as it is, and "group:sales" as "the group sales"."""
    what, colon, rest = name.partition(":")
    return f"the {what} {rest}" if colon and what in ("role", "group") else name


def permission(name: str, labels: Mapping[str, str]) -> str:
    return "every permission" if name == "*" else f"“{labels.get(name, name)}”"


def permissions(names: Iterable[str], labels: Mapping[str, str]) -> str:
    return " and ".join(permission(name, labels) for name in names)


def argument(selector: str) -> str:
    """Returns "files?[].path" as "files.path"."""
    return ".".join(step.key for step in parse(selector) or ()) or selector


def rates(limits: Iterable[object]) -> str:
    """Returns "20/hour" as "20 per hour"."""
    parts = (str(limit).partition("/") for limit in limits)
    return " and ".join(f"{int(calls):,} per {period}" for calls, _, period in parts)


def moment(time: datetime) -> str:
    time = time.astimezone(UTC)
    return f"{time.day} {time:%b %Y, %H:%M} UTC"
